"""The history of who held what, beside every job manager. It outlasts job records and restarts.

`meter` turns grants and frees into spans of constant holding, `store` keeps them in SQLite, `history` runs
both off the path of a grant, and `service` feeds it and answers clients.
"""
