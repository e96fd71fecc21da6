"""Records what a Flux instance's own scheduler is asked and does, for `replay` to compare.

It only reads: it offers no service to the broker, so it is never asked for a grant. `entries` is the format,
`record` the file, and `watch` the requests. It may import `fluxion`, `protocol` and `formats`.
"""
