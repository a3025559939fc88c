"""Networks that map an image to a vector."""
