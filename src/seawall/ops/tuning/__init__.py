"""What a cache may adjust by itself, within the user's bounds."""
