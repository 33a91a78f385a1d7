"""Every change that the harness makes to another package's modules, classes and objects.

`patching` makes these changes, and refuses any other. To add one, add its row here, and call
`patching` where the change is needed. `doctor` checks each target against what is installed.

Where several rows wrap one target, they nest in the order of this file, whichever comes into force
first: a later row sees a call before an earlier one does. A patch on an object comes before any on
its class.

The hooks that a package offers are not patches: log filters, signal handlers, import finders, audit
hooks, the standard streams and the environment. Nor are edits to the ops of a graph.
"""

import dataclasses
import enum
from collections.abc import Mapping

from estimator_harness.compat.versions import OLDEST


class Lifetime(enum.Enum):
    PROCESS = enum.auto()
    # The patch goes when the one object that has it does.
    OBJECT = enum.auto()
    # The patch is undone when its owner's `with` block ends.
    BLOCK = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
    # What needs the patch.
    owner: str
    lifetime: Lifetime
    # Each "module" or "module:Class", with the names that are changed there.
    targets: Mapping[str, str]
    # Whether single objects of those classes are changed, and not the classes.
    on_objects: bool = False
    # Whether those objects may be of any class that imitates the target's.
    is_duck_typed: bool = False
    # Whether the names need not exist beforehand.
    adds_names: bool = False
    # Whether a missing target is passed over.
    is_optional: bool = False
    # The first TensorFlow that needs the patch.
    since: tuple[int, int] = OLDEST
    # The modules of ours that list the targets and change them, where this table does not.
    listed_in: tuple[str, ...] = ()


PROCESS, OBJECT, BLOCK = Lifetime
# Stands for the package of Keras 2, which is `keras` on TensorFlow 2.15 and `tf_keras` later.
KERAS2 = "<Keras 2>"

_NO_ESTIMATOR = (2, 16)
_TF = "tensorflow.python"
_WHEEL = "tensorflow_estimator.python.estimator"
_ESTIMATOR = f"{_WHEEL}.estimator:Estimator"
_GRAPH = f"{_TF}.framework.ops:Graph"
_SESSION = f"{_TF}.client.session:BaseSession"
_SAVER = f"{_TF}.training.saver:Saver"
_FILE_IO = f"{_TF}.lib.io._pywrap_file_io"
_CHECKPOINTS = f"{_TF}.checkpoint.checkpoint_management"
_OP_SEEDS = f"{_TF}.framework.random_seed"
_DATASET_SEEDS = f"{_TF}.data.util.random_seed"
_STOCK_HOOKS = f"{_TF}.training.basic_session_run_hooks"
_V1_OPTIMIZER = f"{_TF}.training.optimizer:Optimizer"
_LEGACY_OPTIMIZER = f"{KERAS2}.src.optimizers.legacy.optimizer_v2:OptimizerV2"
_KERAS_OPTIMIZER = f"{KERAS2}.src.optimizers.optimizer:Optimizer"
_FEATURES_LAYER = f"{KERAS2}.src.feature_column.base_feature_layer:_BaseFeaturesLayer"
_OPTIMIZERS = (_V1_OPTIMIZER, _LEGACY_OPTIMIZER, _KERAS_OPTIMIZER)

# TensorFlow's namespaces can be imported under two roots, and each gives modules of its own.
_ROOTS = ("tensorflow", "tensorflow._api.v2")
_COMPAT = ("", ".compat.v1", ".compat.v2")
_V1_NAMESPACES = [f"{root}{outer}.compat.v1" for root in _ROOTS for outer in _COMPAT]
_V2_NAMESPACES = ["tensorflow", *(name.removesuffix("v1") + "v2" for name in _V1_NAMESPACES)]

# Estimator on the versions of TensorFlow that have dropped it.

NAMESPACES = Patch(
    "the restored Estimator",
    PROCESS,
    {
        **dict.fromkeys(
            _V2_NAMESPACES, "__path__ estimator keras initializers losses metrics optimizers"
        ),
        **dict.fromkeys(_V1_NAMESPACES, "__path__ estimator keras layers"),
        **{f"{name}:nn": "__path__ rnn_cell" for name in _V1_NAMESPACES},
    },
    adds_names=True,
    since=_NO_ESTIMATOR,
)
ESTIMATOR_API_NAME = Patch(
    "the restored Estimator",
    PROCESS,
    {f"{_TF}.util.tf_export": "ESTIMATOR_API_NAME API_ATTRS API_ATTRS_V1"},
    adds_names=True,
    since=_NO_ESTIMATOR,
)
INPUT_PIPELINE_HOOK = Patch(
    "the restored Estimator",
    PROCESS,
    {
        f"{root}{api}.data.experimental": "CheckpointInputPipelineHook"
        for root in _ROOTS
        for api in _COMPAT
    },
    adds_names=True,
    since=_NO_ESTIMATOR,
)
TPU_OPTIMIZERS = Patch(
    "the restored Estimator",
    PROCESS,
    dict.fromkeys(
        (f"{root}.compat.v1.tpu.experimental" for root in _ROOTS),
        "AdagradParameters AdamParameters FtrlParameters StochasticGradientDescentParameters",
    ),
    adds_names=True,
    since=_NO_ESTIMATOR,
)
REAL_TPUS = Patch(
    "the restored Estimator",
    PROCESS,
    {f"{_WHEEL}.tpu.tpu_estimator:TPUEstimator": "__init__"},
    since=_NO_ESTIMATOR,
)
KERAS_SEED_HOLDER = Patch(
    "a seeded Keras", PROCESS, {"tf_keras.src.backend": "_SEED_GENERATOR"}, since=_NO_ESTIMATOR
)
KERAS_SEED_GENERATOR = Patch(
    "a seeded Keras", OBJECT, {"random:Random": "randint"}, on_objects=True, since=_NO_ESTIMATOR
)
KERAS3_IN_ESTIMATOR = Patch(
    "the error for Keras 3",
    PROCESS,
    {
        _ESTIMATOR: "_call_model_fn",
        f"{_WHEEL}.keras_lib": "_clone_and_build_model _any_weight_initialized",
    },
    since=_NO_ESTIMATOR,
)
KERAS3_ENTRY_POINTS = Patch(
    "the error for Keras 3",
    PROCESS,
    {
        "keras.src.layers.layer:Layer": "__call__",
        "keras.src.losses.loss:Loss": "__call__",
        "keras.src.metrics.metric:Metric": "__init__",
        "keras.src.optimizers.base_optimizer:BaseOptimizer": "__init__ apply_gradients",
    },
    is_optional=True,
    since=_NO_ESTIMATOR,
)

# Old code's imports.

IMPORT_REDIRECTS = Patch(
    "a script's imports", PROCESS, {"builtins": "__import__", "importlib": "import_module"}
)
TENSORFLOW_1 = Patch(
    "TensorFlow 1 mode",
    PROCESS,
    {},
    listed_in=(
        *("compat.tf1.moved_names", "compat.tf1.python_names", "compat.tf1.interface"),
        "compat.tf1.keras_cells",
    ),
)

# Scripts for TensorFlow 2.0 to 2.14.

_EARLY = "a script for an early TensorFlow 2"
_V2_API = ("tensorflow._api.v2", "tensorflow._api.v2.compat.v2")
_KERAS_API = (
    *(f"{KERAS2}.api._{api}.keras" for api in ("v1", "v2")),
    *(f"tensorflow{api}.keras" for api in _COMPAT),
)
_KERAS_CLASSES = ("Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Nadam", "RMSprop", "SGD")

EARLY_NAMES = Patch(
    _EARLY,
    BLOCK,
    {
        **dict.fromkeys(("tensorflow", "tensorflow.compat.v2", _V2_API[1]), "mixed_precision"),
        **dict.fromkeys(
            (f"{root}.train.experimental" for root in _V2_API),
            """DynamicLossScale FixedLossScale LossScale disable_mixed_precision_graph_rewrite
            enable_mixed_precision_graph_rewrite""",
        ),
        **dict.fromkeys(
            (f"tensorflow._api.v2{api}.data.experimental" for api in _COMPAT),
            "StatsAggregator bytes_produced_stats latency_stats",
        ),
        **dict.fromkeys(
            (f"{_WHEEL}.api._{api}.estimator" for api in ("v1", "v2")),
            "BoostedTreesClassifier BoostedTreesEstimator BoostedTreesRegressor",
        ),
    },
    adds_names=True,
)
EARLY_DATA_OPTIONS = Patch(
    _EARLY,
    BLOCK,
    {
        f"{_TF}.data.ops.options:Options": "_to_proto",
        f"{_TF}.data.ops.options:OptimizationOptions": """autotune autotune_buffers
            autotune_cpu_budget autotune_ram_budget filter_with_random_uniform_fusion
            hoist_random_uniform map_vectorization""",
    },
    adds_names=True,
)
EARLY_KERAS_NAMES = Patch(
    _EARLY,
    BLOCK,
    {
        **{f"{root}.mixed_precision": "experimental" for root in _KERAS_API},
        **dict.fromkeys(
            (f"{root}.experimental" for root in _KERAS_API),
            "LinearCosineDecay NoisyLinearCosineDecay PeepholeLSTMCell",
        ),
        f"{KERAS2}.src.engine.base_layer:Layer": "apply",
        f"{KERAS2}.src.engine.sequential:Sequential": "predict_classes predict_proba",
        f"{KERAS2}.src.engine.training:Model": "compile",
        f"{KERAS2}.src.engine.training_v1:Model": "compile",
    },
    adds_names=True,
)
# A script's own class of optimizer. An optimizer's `__class__` is changed under WRAPPED_OPTIMIZER.
EARLY_SUBCLASS = Patch(_EARLY, OBJECT, {"builtins:type": "__bases__"}, on_objects=True)
EARLY_OPTIMIZERS = Patch(
    _EARLY,
    BLOCK,
    {
        **{f"{KERAS2}.src.optimizers.{name.lower()}:{name}": "__init__" for name in _KERAS_CLASSES},
        _KERAS_OPTIMIZER: "__init_subclass__ apply_gradients get_gradients get_updates minimize",
        f"{_WHEEL}.canned.optimizers": "get_optimizer_instance_v2",
        _ESTIMATOR: "_call_model_fn",
    },
    adds_names=True,
)

# Managed scripts. A follower's guard comes first, so that it gets a local path in a URL's place.

FOLLOWER_OPEN = Patch("a follower", PROCESS, {"builtins": "open"})
FOLLOWER_FILES = Patch(
    "a follower",
    PROCESS,
    {
        "os": "open mkdir link symlink remove unlink rmdir rename replace",
        "shutil": "rmtree",
        _FILE_IO: """BufferedInputStream WritableFile CopyFile RenameFile DeleteFile
            DeleteRecursively""",
        f"{_TF}.lib.io.tf_record:TFRecordWriter": "__init__",
        f"{_TF}.client._pywrap_events_writer": "EventsWriter",
        _SAVER: "save",
    },
)
SCRIPT_PATHS = Patch(
    "a managed script",
    BLOCK,
    {
        _FILE_IO: """BufferedInputStream WritableFile CopyFile RenameFile DeleteFile
            DeleteRecursively FileExists IsDirectory GetChildren Stat GetMatchingFiles CreateDir
            RecursivelyCreateDir HasAtomicMove""",
        f"{_TF}.lib.io.tf_record": "tf_record_iterator",
        f"{_TF}.lib.io.tf_record:TFRecordWriter": "__init__",
        f"{_TF}.client._pywrap_events_writer": "EventsWriter",
        f"{_TF}.summary.writer.event_file_writer:EventFileWriter": "__init__",
        f"{_TF}.data.ops.readers": "_create_or_validate_filenames_dataset",
        f"{_TF}.data.ops.dataset_ops:DatasetV2": "list_files",
        _SAVER: "save restore",
        f"{_TF}.training.py_checkpoint_reader": "CheckpointReader",
        f"{_TF}.training.checkpoint_utils": "_set_checkpoint_initializer",
        f"{_WHEEL}.estimator": "maybe_overwrite_model_dir_and_session_config",
    },
)
SCRIPT_CALLS = Patch(
    "a managed script",
    BLOCK,
    {
        _ESTIMATOR: "train evaluate predict _export_all_saved_models",
        f"{_WHEEL}.estimator": "_load_global_step_from_checkpoint_dir",
        f"{_WHEEL}.training:_TrainingExecutor": "__init__",
        f"{_WHEEL}.inputs.queues.feeding_functions": "_enqueue_data",
        f"{_TF}.training.checkpoint_utils": "load_variable list_variables",
        _CHECKPOINTS: "_GetCheckpointFilename update_checkpoint_state_internal",
        _OP_SEEDS: "get_seed",
    },
)
SCRIPT_FILE_STATUS = Patch("a managed script", BLOCK, {"os": "stat lstat access readlink"})
SCRIPT_GENERATORS = Patch(
    "a managed script", BLOCK, {"random": "seed", "numpy.random": "seed default_rng"}
)
SCRIPT_EXIT = Patch("a managed script", BLOCK, {"os": "_exit"})
SCRIPT_QUEUE_ORDER = Patch(
    "a managed script",
    OBJECT,
    {f"{_WHEEL}.inputs.queues.feeding_queue_runner:_FeedingQueueRunner": "_feed_fns"},
    on_objects=True,
)

# Horovod.

SCRIPT_HOROVOD = Patch(
    "a managed script's workers", PROCESS, {"horovod.tensorflow": "init"}, is_optional=True
)
RENDEZVOUS_ERRORS = Patch(
    "Horovod's rendezvous", OBJECT, {"socketserver:BaseServer": "handle_error"}, on_objects=True
)

# Seeds. An op is marked as unseeded before a run or a script gives it seeds.

SECRET_SEEDS = Patch("a run's seed", BLOCK, {_OP_SEEDS: "get_seed"})
HIDDEN_SEEDS = Patch("a run's seed", BLOCK, {_GRAPH: "as_graph_def", _DATASET_SEEDS: "get_seed"})
UNSEEDED_OPS = Patch("the marks on unseeded ops", BLOCK, {_OP_SEEDS: "get_seed"})
UNSEEDED_DATASETS = Patch("the marks on unseeded ops", BLOCK, {_DATASET_SEEDS: "get_seed"})
NEXT_OP_MARK = Patch(
    "the marks on unseeded ops", OBJECT, {_GRAPH: "_attr_scope_map"}, on_objects=True
)
EAGER_SEED = Patch(
    "a run's seed", OBJECT, {f"{_TF}.eager.context:Context": "_seed _rng"}, on_objects=True
)
LENIENT_DETERMINISM = Patch(
    "op determinism",
    BLOCK,
    {
        _OP_SEEDS: "config",
        f"{_TF}.ops.image_ops_impl": "config",
        f"{_TF}.ops.nn_ops": "config",
        f"{_TF}.ops.stateful_random_ops": "config non_deterministic_ints",
        f"{_TF}.ops.gen_image_ops": "sample_distorted_bounding_box_v2",
    },
)

# A run's files.

SCRATCH_FILES = Patch(
    "the scratch folder",
    BLOCK,
    {f"{_TF}.autograph.pyct.loader": "tempfile", f"{_WHEEL}.estimator": "tempfile"},
)
OPENED_CHECKPOINTS = Patch(
    "the record of opened checkpoints",
    BLOCK,
    {
        f"{_TF}.training.checkpoint_utils": "_get_checkpoint_filename",
        f"{_TF}.training.py_checkpoint_reader": "NewCheckpointReader",
    },
)
CHECKPOINT_SEARCHES = Patch(
    "background checkpoints", BLOCK, {_CHECKPOINTS: "_GetCheckpointFilename"}
)
OMITTED_VARIABLES = Patch(
    "a resume", BLOCK, {_SAVER: "restore"}, on_objects=True, is_duck_typed=True
)
FILE_CACHES = Patch("an input's file caches", BLOCK, {f"{_TF}.data.ops.cache_op": "_cache"})

# An Estimator in a run.

ESTIMATOR_IN_A_RUN = Patch(
    "a run",
    BLOCK,
    {
        _ESTIMATOR: """_config _model_dir _session_config _device_fn _train_distribution
            _eval_distribution _call_model_fn _call_input_fn _get_features_and_labels_from_input_fn
            _get_iterator_from_input_fn _train_model _train_with_estimator_spec _actual_eval
            _evaluate_build_graph _evaluate_run _train_model_default"""
    },
    on_objects=True,
)
ESTIMATOR_OF_A_RUN = Patch(
    "`Run.estimator`, or a follower",
    OBJECT,
    {
        _ESTIMATOR: """_config _model_dir _session_config _device_fn _train_distribution
            _eval_distribution _call_model_fn"""
    },
    on_objects=True,
)
RUN_CONFIG = Patch(
    "a RunConfig with or without its cluster",
    OBJECT,
    {
        f"{_WHEEL}.run_config:RunConfig": """_train_distribute _eval_distribute
            _experimental_distribute _session_config _cluster_spec _task_type _task_id _is_chief
            _num_ps_replicas _num_worker_replicas _global_id_in_cluster _master _evaluation_master
            _service"""
    },
    on_objects=True,
)
COORDINATOR_MODE = Patch(
    "a RunConfig with or without its cluster",
    OBJECT,
    {f"{_WHEEL}.run_config:RunConfig": "_distribute_coordinator_mode"},
    on_objects=True,
    adds_names=True,
)
IDLE_THREADS = Patch(
    "a run on two cores", OBJECT, {f"{_TF}.eager.context:Context": "_config"}, on_objects=True
)
KEPT_SESSION = Patch("a managed script's `train`", BLOCK, {_SESSION: "close"}, on_objects=True)
TRAINING_SESSION = Patch(
    "a run's sessions",
    OBJECT,
    {
        f"{_TF}.training.monitored_session:Scaffold": "_init_fn",
        f"{_TF}.training.coordinator:Coordinator": "should_stop",
        _SESSION: "close",
    },
    on_objects=True,
)

# Jobs that were written for a cluster.

_MULTI_WORKER = f"{_TF}.distribute.collective_all_reduce_strategy:CollectiveAllReduceExtended"
_STRATEGY_STOPPER = f"{_WHEEL}.early_stopping:_MultiWorkerEarlyStoppingHook"
_SYNC_REPLICAS = f"{_TF}.training.sync_replicas_optimizer:SyncReplicasOptimizer"
CLUSTER_TASKS = Patch(
    "a cluster's task",
    BLOCK,
    {
        f"{_WHEEL}.run_config": "distribute_coordinator_training",
        f"{_WHEEL}.run_config:RunConfig": "_init_distributed_setting_from_environment_var",
        f"{_WHEEL}.training": "_DELAY_SECS_PER_WORKER",
        f"{_WHEEL}.training:_TrainingExecutor": "_start_std_server run",
        _MULTI_WORKER: "_initialize_multi_worker",
        _STRATEGY_STOPPER: "begin",
    },
)
STRATEGY_STOPPER = Patch(
    "a cluster's task",
    OBJECT,
    {_STRATEGY_STOPPER: "_global_step_tensor _stop_var _stop_placeholder _stop_op"},
    on_objects=True,
    adds_names=True,
)
MULTI_WORKER_STRATEGY = Patch(
    "a cluster's task",
    OBJECT,
    {_MULTI_WORKER: "_num_workers _id_in_cluster _is_chief _call_for_each_replica"},
    on_objects=True,
)
SYNC_REPLICAS = Patch(
    "a cluster's task",
    BLOCK,
    {
        _SYNC_REPLICAS: "apply_gradients get_chief_queue_runner get_init_tokens_op",
        f"{_TF}.training.sync_replicas_optimizer:_SyncReplicasOptimizerHook": (
            "begin after_create_session"
        ),
    },
)
SYNC_REPLICAS_OPS = Patch(
    "a cluster's task",
    OBJECT,
    {_SYNC_REPLICAS: "chief_init_op local_step_init_op ready_for_local_init_op"},
    on_objects=True,
    adds_names=True,
)

# Hooks.

HOOK_SESSION = Patch("a run's hooks", BLOCK, {_SESSION: "run make_callable"}, on_objects=True)
HOOK_FETCHES = Patch("a run's hooks", BLOCK, {_GRAPH: "as_graph_element"}, on_objects=True)
EARLY_STOPPING = Patch("a run's hooks", BLOCK, {f"{_WHEEL}.early_stopping": "read_eval_metrics"})
STOCK_HOOKS = Patch(
    "a run's hooks",
    OBJECT,
    {
        f"{_STOCK_HOOKS}:SecondOrStepTimer": "_last_triggered_step _last_triggered_time",
        f"{_STOCK_HOOKS}:StopAtStepHook": "_last_step",
        f"{_WHEEL}.early_stopping:_StopOnPredicateHook": "_timer",
        "types:CellType": "cell_contents",  # The folder that a `stop_if_*` hook reads.
    },
    on_objects=True,
)

# Graphs.

REPLACED_OPS = Patch("a rewritten graph", OBJECT, {_GRAPH: "as_graph_element"}, on_objects=True)
NATIVE_KERNELS = Patch(
    "`native_kernels`",
    OBJECT,
    {
        _GRAPH: "as_graph_def get_operations",
        _SESSION: "_do_run _call_tf_sessionrun _make_callable_from_options",
    },
    on_objects=True,
)
ORDERED_LOOPS = Patch(
    "a collective in a loop", OBJECT, {_GRAPH: "_create_op_internal"}, on_objects=True
)
FAST_COLUMNS = Patch(
    "`fast_columns`",
    BLOCK,
    {
        f"{_TF}.feature_column.feature_column": "embedding_ops sparse_ops",
        f"{_TF}.feature_column.feature_column_v2": "embedding_ops sparse_ops",
        f"{_TF}.feature_column.feature_column_v2:BucketizedColumn": (
            "_get_sparse_tensors_for_input_tensor"
        ),
        f"{_TF}.feature_column.feature_column_v2:IndicatorColumn": "_transform_id_weight_pair",
        f"{_TF}.training.optimizer": "_deduplicate_indexed_slices",
        f"{_WHEEL}.canned.linear": "_compute_fraction_of_zero",
        f"{KERAS2}.src.optimizers.legacy.optimizer_v2": "_deduplicate_indexed_slices",
        _FEATURES_LAYER: "_process_dense_tensor",
    },
)
COLUMN_USES = Patch(
    "the record of a run's columns",
    BLOCK,
    {
        f"{_TF}.feature_column.feature_column": "_internal_input_layer _create_weighted_sum",
        f"{_TF}.feature_column.feature_column_v2": "_create_weighted_sum",
        _FEATURES_LAYER: "_process_dense_tensor",
    },
)
FAST_GRADIENTS = Patch(
    "`fast_columns`",
    OBJECT,
    {f"{_TF}.framework.ops:Operation": "_gradient_function"},
    on_objects=True,
)

# Optimizers.

WRAPPED_OPTIMIZER = Patch(
    "`wrap_optimizer`", OBJECT, dict.fromkeys(_OPTIMIZERS, "__class__"), on_objects=True
)
NEW_OPTIMIZERS = Patch("`auto_wrap`", BLOCK, dict.fromkeys(_OPTIMIZERS, "__init__"))
OPTIMIZER_SCOPE = Patch(
    "`OptimizerScope`",
    BLOCK,
    {
        _V1_OPTIMIZER: "compute_gradients apply_gradients",
        _LEGACY_OPTIMIZER: "_compute_gradients get_gradients apply_gradients",
        _KERAS_OPTIMIZER: "compute_gradients apply_gradients minimize",
    },
)
MINIMIZE = Patch(
    "a Keras optimizer's `minimize`",
    BLOCK,
    {_LEGACY_OPTIMIZER: "apply_gradients", _KERAS_OPTIMIZER: "apply_gradients"},
    on_objects=True,
)

# Keras models.

COMPILE = Patch(
    "`wrap_model`",
    OBJECT,
    {f"{KERAS2}.src.engine.training:Model": "compile _harness_compile_arguments"},
    on_objects=True,
    adds_names=True,
)
OPTIMIZER_COPY = Patch(
    "a Keras model's graph",
    OBJECT,
    {
        _LEGACY_OPTIMIZER: "_slots _slot_names _weights _iterations _hypers_created",
        _KERAS_OPTIMIZER: "_built",
        f"{KERAS2}.src.optimizers.nadam:Nadam": "_u_product_counter",
    },
    on_objects=True,
)
VARIABLE_IDENTITY = Patch(
    "a Keras model's graph",
    BLOCK,
    {f"{_TF}.ops.resource_variable_ops:BaseResourceVariable": "__class__ _unique_id"},
    on_objects=True,
    is_duck_typed=True,
)
ELEMENTWISE_EQUALITY = Patch(
    "a Keras model's graph",
    BLOCK,
    {"tensorflow:Tensor": "__eq__ __ne__", "tensorflow:Variable": "__eq__ __ne__"},
)

PATCHES = tuple(row for row in list(globals().values()) if isinstance(row, Patch))
