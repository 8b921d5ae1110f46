"""The proxy: IFRT requests in; instructions to workers, and replies, out.

`core.Proxy` and all that it uses run without sockets or a clock. `server`, `service`,
`placement`, `compiler` and `access` are the I/O around it.
"""
