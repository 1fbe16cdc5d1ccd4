"""`seawall drill`: each storm against no cache, a textbook cache and Seawall, on servers that it starts itself."""
