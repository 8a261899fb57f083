"""Philox 4x32-10 (Salmon et al., SC 2011) in the kernel language, so that every target has it."""

from __future__ import annotations

DOMAIN = "{[mix]: 0<=mix<10}"


def random_words(key: str, counter: tuple[str, str, str, str]) -> str:
    """Statements that set `word0` to `word3` from a 64-bit key and four 32-bit counters."""
    start = "\n".join(f"<uint32> word{n} = uint32({value})" for n, value in enumerate(counter))
    return f"""
        {start}
        <uint32> key0 = uint32({key})
        <uint32> key1 = uint32({key} >> 32)
        for mix
            <uint64> product0 = uint64(word0) * {0xD2511F53}
            <uint64> product1 = uint64(word2) * {0xCD9E8D57}
            word0 = uint32(product1 >> 32) ^ word1 ^ key0
            word1 = uint32(product1)
            word2 = uint32(product0 >> 32) ^ word3 ^ key1
            word3 = uint32(product0)
            key0 = key0 + {0x9E3779B9}
            key1 = key1 + {0xBB67AE85}
        end
    """


def uniform(word: str) -> str:
    """A float32 strictly between 0 and 1. With 23 bits, adding the half is exact."""
    return f"((float32({word} >> 9) + 0.5) * {2.0**-23})"
