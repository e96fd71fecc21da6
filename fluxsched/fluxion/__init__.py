"""What a real Flux instance has beyond RFC 27 and 28, and what a site that runs Fluxion relies on.

The conversation in `protocol` works with any job manager. This package asks a Flux broker for the rest:
its configuration and Fluxion's settings, what a switch would change, why Flux holds a job. It may import
`protocol`, `core` and `formats`.
"""
