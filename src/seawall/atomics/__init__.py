"""Quotas, counters, locks and updates that are safe to retry."""
