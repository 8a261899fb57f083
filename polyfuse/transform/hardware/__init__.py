"""Hardware instructions as small loop nests, and the transform that puts them in a kernel."""
