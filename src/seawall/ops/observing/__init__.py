"""What each process counts and posts, and what operators read from that."""
