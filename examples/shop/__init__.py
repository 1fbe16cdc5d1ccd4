"""A small shop on FastAPI and SQLAlchemy, with Seawall in front of its database."""
