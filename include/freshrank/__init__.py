"""What every stage shares: the spec, stored formats, metrics, the gate's rule and the service clients.

The public surface is the command line, the spec and the settings. These modules are internal.
"""

__version__ = "0.2.0"
