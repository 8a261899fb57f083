"""The code of the sub-nests that `use_instruction` has matched."""
