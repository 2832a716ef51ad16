"""`*.claim.toml` files to plain data and back."""

from .reading import SUFFIX, ClaimFile, Search, read_claim_file
from .writing import write_claim_file

__all__ = ["SUFFIX", "ClaimFile", "Search", "read_claim_file", "write_claim_file"]
