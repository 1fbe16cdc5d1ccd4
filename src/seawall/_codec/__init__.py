"""Values as bytes, and copies of them."""
