"""What `tensorflow.python.framework.device` chooses at its import, before the mode can be on."""

import tensorflow as tf

DeviceSpec = tf.compat.v1.DeviceSpec
