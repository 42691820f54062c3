"""Everything that sets ranges or weights from data."""
