"""Matrix products, Einsum and Det."""
