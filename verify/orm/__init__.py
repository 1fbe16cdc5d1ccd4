"""Small applications on both ORMs, and runs that compare their cached answers with the database's."""
