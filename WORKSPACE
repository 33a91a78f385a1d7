# Not the package's name: in runfiles, a folder of that name would hide it.
workspace(name = "harness")
