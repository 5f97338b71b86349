"""The state of a process: extension modules, topology, communicators and the tuning file."""
