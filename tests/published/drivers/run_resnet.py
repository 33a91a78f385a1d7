import runpy

import common

common.stay_offline()
runpy.run_module("official.r1.resnet.cifar10_main", run_name="__main__")
