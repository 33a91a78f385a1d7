"""Where Python keeps the code that is not the user's own."""

import functools
import os
import site
import sys
import sysconfig


@functools.cache
def library_folders() -> tuple[str, ...]:
    """Each ends with a separator. Bazel and other tools put packages on the path by themselves."""
    paths = sysconfig.get_paths()
    folders = {paths["stdlib"], paths["platstdlib"], *site.getsitepackages()}
    folders.add(site.getusersitepackages())
    folders.update(each for each in sys.path if each.endswith(("site-packages", "dist-packages")))
    return tuple({os.path.join(form, "") for f in folders for form in (f, os.path.realpath(f))})
