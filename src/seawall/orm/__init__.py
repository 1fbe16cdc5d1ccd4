"""What a loader read and what a transaction wrote, as names. SQLAlchemy and Django both use this one model.

It works on the SQL that reaches the driver and on the database's own catalog, not on an ORM's idea of either. So
relations, inheritance, bulk and raw statements need no cases of their own, and collations, views, cascades and
triggers are known as they really are.

| name                       | a read depends on it if it...      | a write invalidates it if it...                  |
|----------------------------|------------------------------------|--------------------------------------------------|
| `sql:product.category=3`   | only sees rows with that value     | touches a row that had or gets that value        |
| `sql:product.category`     | only sees rows with certain values | touches rows whose values there are not known    |
| `sql:product`              | may see any row of the table       | touches the table                                |
| `sql:`                     | is not understood                  | always                                           |
| `sql:*`                    | always                             | is not understood                                |

A row is the value of its primary key. `tokens`, `reads` and `writes` turn a statement into a plan, with no I/O.
`catalog` reads the `schema`. `changes` turns written rows into names. `tenants` gives each schema its own.
`effects` tells what else a statement does. `tracker` follows one `connection`, with its `transaction`, its `locks` and
its `settings`, for the `watcher` of a database. `schema_cache` keeps what a process has read of the catalog.
"""
