"""Reading images, recordings and arrays."""
