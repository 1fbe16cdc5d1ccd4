"""`seawall proxy`: the ASGI page cache in front of an application that forwards each request to one upstream."""
