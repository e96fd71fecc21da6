"""The history of who held what, beside every job manager. It outlasts job records and restarts.

`meter` turns grants and frees into spans of constant holding, `store` keeps them in SQLite, and `service`
runs both off the path of a grant. It may import the core's door, `api.schema` and `formats`.
"""
