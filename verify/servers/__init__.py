"""Real servers on loopback, and a proxy that stages faults between them and their clients."""
