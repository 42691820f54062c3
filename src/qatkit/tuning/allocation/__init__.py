"""``choose_bits``: which layers get how many bits."""
