"""The tiers in process memory and in host memory."""
