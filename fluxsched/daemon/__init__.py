"""The asyncio process around the core.

`app` reads the configuration, and puts a daemon together from a scheduler (`service`), the job manager that
it works for (`job_managers`, over `links`), the clients' sockets, `usage` and `metrics`. It may import every
package but `cli`, `replay`, `runner` and `launcher`.
"""
