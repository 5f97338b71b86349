from importlib import metadata

from jaxreduce._src.version import __version__

# Started in a checkout, Python imports these sources, but pip has put the extensions elsewhere.
__path__ += [
    str(installed.locate_file("jaxreduce/_src"))
    for installed in metadata.distributions(name="jaxreduce")
    if installed.version == __version__
]
