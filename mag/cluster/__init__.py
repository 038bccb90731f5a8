"""One server over several boxes, on Ray Serve.

The front has the port, the keys and the stored data. Each replica runs mag's app over an engine of
its own. Ray places, watches and restarts the replicas, and picks one for each request. Only the
modules in `on_ray` import it.
"""
