"""Where Python keeps the code that is not the user's own."""

import functools
import os
import site
import sys
import sysconfig


@functools.cache
def library_folders() -> tuple[str, ...]:
    """The folders, each ending with a separator. They include those that Bazel puts on the path."""
    paths = sysconfig.get_paths()
    folders = {paths["stdlib"], paths["platstdlib"], *site.getsitepackages()}
    folders.add(site.getusersitepackages())
    folders.update(path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
    folders |= {os.path.realpath(folder) for folder in folders}
    return tuple({os.path.join(folder, "") for folder in folders})
