"""Where each `tf.contrib` name went. A name is here only if its successor means the same.

Keys are paths below `tf.contrib`. A place is `MODULE` or `MODULE:ATTRIBUTE.ATTRIBUTE`.
"""

_V1 = "tensorflow.compat.v1:"
_PYTHON = "tensorflow.python."
_ESTIMATOR = "tensorflow_estimator.python.estimator."
_ADAPTERS = f"{__package__}."

# The packages of tf.contrib 1.15, most of which have no successor.
_PACKAGES = """autograph batching bayesflow boosted_trees checkpoint cloud cluster_resolver compiler
    constrained_optimization copy_graph crf cudnn_rnn data deprecated distribute distributions eager
    estimator factorization feature_column ffmpeg framework gan graph_editor grid_rnn image
    input_pipeline integrate keras kernel_methods labeled_tensor layers learn legacy_seq2seq
    linear_optimizer lite lookup losses memory_stats metrics mixed_precision model_pruning nccl nn
    opt optimizer_v2 periodic_resample predictor proto quantization quantize receptive_field
    recurrent reduce_slice_ops remote_fused_graph resampler rnn rpc saved_model seq2seq
    session_bundle signal slim solvers sparsemax specs staging stat_summarizer stateless summary
    tensor_forest tensorboard tensorrt testing tfprof timeseries tpu training util"""


def _each(path: str, names: str, place: str) -> dict[str, str]:
    return {f"{path}.{name}": place + name for name in names.split()}


# Modules that have all the names of a place, and those that NAMES adds.
MODULES = {
    "framework": "tf_slim.ops.variables",
    "framework.python.ops": "tf_slim.ops.variables",
    "framework.python.ops.arg_scope": "tf_slim.ops.arg_scope",
    "framework.python.ops.variables": "tf_slim.ops.variables",
    "layers": "tf_slim.layers",
    "layers.python.layers": "tf_slim.layers",
    "losses": "tf_slim.losses",
    "losses.python.losses": "tf_slim.losses",
    "metrics": "tf_slim.metrics",
    "metrics.python.ops.metric_ops": "tf_slim.metrics.metric_ops",
    "slim": "tf_slim",
    "slim.nets": "tf_slim.nets",
    "slim.python.slim": "tf_slim",
    "slim.python.slim.data": "tf_slim.data",
    "slim.python.slim.nets": "tf_slim.nets",
    "tensorboard.plugins.projector": "tensorboard.plugins.projector",
    "training.python.training.training": "tf_slim.training.training",
    "training.python.training.evaluation": "tf_slim.training.evaluation",
}

# Paths that hold the same names as another.
ALIASES = {
    "cluster_resolver.python.training": "cluster_resolver",
    "cluster_resolver.python.training.tpu_cluster_resolver": "cluster_resolver",
    "crf.python.ops.crf": "crf",
    "framework.python.framework.checkpoint_utils": "framework",
    "lookup.lookup_ops": "lookup",
    "rnn.python.ops.core_rnn_cell": "rnn",
    "rnn.python.ops.rnn": "rnn",
    "rnn.python.ops.rnn_cell": "rnn",
    "rnn.python.ops.lstm_ops": "rnn",
    "training.python.training.device_setter": "training",
    "training.python.training.hparam": "training",
    "cudnn_rnn.python.ops.cudnn_rnn_ops": "cudnn_rnn",
    "feature_column.python.feature_column.sequence_feature_column": "feature_column",
    "image.python.ops.image_ops": "image",
    "layers.feature_column": "layers",
    "layers.python.layers.feature_column": "layers",
    "layers.python.layers.feature_column_ops": "layers",
    "learn.python.learn": "learn",
    "learn.python.learn.experiment": "learn",
    "learn.python.learn.export_strategy": "learn",
    "learn.python.learn.estimators.run_config": "learn",
    **{
        f"data.python.ops.{name}": "data"
        for name in ("batching", "grouping", "interleave_ops", "readers", "shuffle_ops")
    },
    **{
        f"estimator.python.estimator.{name}": "estimator"
        for name in ("early_stopping", "extenders", "head", "multi_head", "rnn")
    },
    **{
        f"opt.python.training.{name}": "opt"
        for name in (
            *("adamax", "lars_optimizer", "lazy_adam_optimizer", "moving_average_optimizer"),
            *("nadam_optimizer", "weight_decay_optimizers"),
        )
    },
    **{
        f"seq2seq.python.ops.{name}": "seq2seq"
        for name in (
            *("attention_wrapper", "basic_decoder", "beam_search_decoder", "beam_search_ops"),
            *("decoder", "helper", "loss"),
        )
    },
}

_ARG_SCOPE = "add_arg_scope arg_scope arg_scoped_arguments current_arg_scope has_arg_scope"

NAMES = {
    "keras": f"{_V1}keras",
    "signal": f"{_V1}signal",
    **_each(
        "cluster_resolver",
        """ClusterResolver GCEClusterResolver KubernetesClusterResolver SimpleClusterResolver
        TFConfigClusterResolver TPUClusterResolver""",
        f"{_V1}distribute.cluster_resolver.",
    ),
    "cluster_resolver.UnionClusterResolver": f"{_V1}distribute.cluster_resolver.UnionResolver",
    "compiler.jit.experimental_jit_scope": f"{_V1}xla.experimental.jit_scope",
    **_each(
        "crf",
        """crf_binary_score crf_decode crf_log_likelihood crf_log_norm crf_sequence_score
        crf_unary_score viterbi_decode""",
        f"{_ADAPTERS}crf:",
    ),
    **_each(
        "cudnn_rnn", "CudnnCompatibleGRUCell CudnnCompatibleLSTMCell", f"{_ADAPTERS}cudnn_rnn:"
    ),
    **_each(
        "data",
        """AUTOTUNE CheckpointInputPipelineHook Counter CsvDataset Optional RandomDataset Reducer
        SqlDataset TFRecordWriter bucket_by_sequence_length choose_from_datasets copy_to_device
        dense_to_sparse_batch enumerate_dataset get_next_as_optional get_single_element
        group_by_reducer group_by_window ignore_errors make_batched_features_dataset
        make_csv_dataset make_saveable_from_iterator map_and_batch parallel_interleave
        parse_example_dataset prefetch_to_device rejection_resample sample_from_datasets scan
        shuffle_and_repeat unbatch unique""",
        f"{_V1}data.experimental.",
    ),
    **_each("data", "Dataset Iterator TextLineDataset TFRecordDataset", f"{_V1}data."),
    **_each(
        "data",
        """batch_and_drop_remainder padded_batch_and_drop_remainder read_batch_features
        sloppy_interleave""",
        f"{_ADAPTERS}data:",
    ),
    **_each("distribute", "OneDeviceStrategy ReductionToOneDevice", f"{_V1}distribute."),
    **_each(
        "distribute",
        """CrossDeviceOps ReplicaContext get_loss_reduction get_replica_context get_strategy
        has_strategy in_cross_replica_context""",
        f"{_V1}distribute.",
    ),
    **_each(
        "distribute",
        """AllReduceCrossDeviceOps CollectiveAllReduceStrategy MirroredStrategy
        ParameterServerStrategy""",
        f"{_ADAPTERS}distribute:",
    ),
    "distribute.AllReduceCrossTowerOps": f"{_ADAPTERS}distribute:AllReduceCrossDeviceOps",
    "distribute.DistributeConfig": f"{_PYTHON}distribute.distribute_config:DistributeConfig",
    "distribute.DistributionStrategy": f"{_V1}distribute.Strategy",
    "distribute.ReductionToOneDeviceCrossDeviceOps": f"{_V1}distribute.ReductionToOneDevice",
    "distribute.get_distribution_strategy": f"{_V1}distribute.get_strategy",
    "distribute.has_distribution_strategy": f"{_V1}distribute.has_strategy",
    **_each("estimator", "TowerOptimizer replicate_model_fn", f"{_ADAPTERS}towers:"),
    **_each(
        "distributions",
        """Bernoulli Beta Categorical Dirichlet DirichletMultinomial Exponential Gamma Laplace
        Multinomial Normal StudentT Uniform kl_divergence""",
        f"{_V1}distributions.",
    ),
    **_each(
        "estimator",
        "BaselineEstimator DNNEstimator DNNLinearCombinedEstimator LinearEstimator add_metrics",
        f"{_V1}estimator.",
    ),
    **_each(
        "estimator",
        """InMemoryEvaluatorHook build_raw_supervised_input_receiver_fn call_logit_fn
        dnn_logit_fn_builder linear_logit_fn_builder make_early_stopping_hook
        make_stop_at_checkpoint_step_hook stop_if_higher_hook stop_if_lower_hook
        stop_if_no_decrease_hook stop_if_no_increase_hook""",
        f"{_V1}estimator.experimental.",
    ),
    "estimator.read_eval_metrics": f"{_ESTIMATOR}early_stopping:read_eval_metrics",
    **_each(
        "estimator",
        """binary_classification_head logistic_regression_head multi_class_head
        poisson_regression_head regression_head""",
        f"{_ADAPTERS}estimator.heads:",
    ),
    **_each("estimator", "multi_head", f"{_ADAPTERS}estimator.multi_head:"),
    **_each("estimator", "multi_label_head", f"{_ADAPTERS}estimator.multi_label_head:"),
    **_each("estimator", "RNNClassifier RNNEstimator", f"{_ADAPTERS}estimator.rnn:"),
    **_each("estimator", "forward_features", f"{_ADAPTERS}estimator.extenders:"),
    **_each("estimator", "clip_gradients_by_norm", f"{_ADAPTERS}opt.wrappers:"),
    **_each(
        "feature_column",
        """sequence_categorical_column_with_hash_bucket sequence_categorical_column_with_identity
        sequence_categorical_column_with_vocabulary_file
        sequence_categorical_column_with_vocabulary_list""",
        f"{_V1}feature_column.",
    ),
    **_each(
        "feature_column",
        "sequence_input_layer sequence_numeric_column",
        f"{_ADAPTERS}columns.sequences:",
    ),
    **_each("framework", _ARG_SCOPE, "tf_slim.ops.arg_scope:"),
    **_each("framework.python.ops", _ARG_SCOPE, "tf_slim.ops.arg_scope:"),
    **_each(
        "framework",
        """TensorSpec argsort assert_same_float_dtype assert_scalar
        convert_to_tensor_or_sparse_tensor is_tensor sort""",
        _V1,
    ),
    **_each(
        "framework",
        "get_name_scope init_from_checkpoint list_variables load_checkpoint load_variable",
        f"{_ADAPTERS}framework:",
    ),
    **_each(
        "framework",
        "deprecated deprecated_arg_values deprecated_args",
        f"{_PYTHON}util.deprecation:",
    ),
    **_each(
        "framework", "smart_case smart_cond smart_constant_value", f"{_PYTHON}framework.smart_cond:"
    ),
    **_each("framework", "prepend_name_scope strip_name_scope", f"{_PYTHON}framework.ops:"),
    "framework.nest": f"{_PYTHON}util.nest",
    **{
        f"{path}.{name}": f"{place}{name}"
        for path in ("layers", "slim")
        for name, place in (
            ("embed_sequence", f"{_ADAPTERS}layers:"),
            ("safe_embedding_lookup_sparse", f"{_ADAPTERS}layers:"),
        )
    },
    **_each(
        "layers",
        """bucketized_column crossed_column embedding_column one_hot_column real_valued_column
        shared_embedding_columns sparse_column_with_hash_bucket
        sparse_column_with_integerized_feature sparse_column_with_keys
        sparse_column_with_vocabulary_file weighted_sparse_column""",
        f"{_ADAPTERS}columns.constructors:",
    ),
    **_each(
        "layers",
        """create_feature_spec_for_parsing input_from_feature_columns
        sequence_input_from_feature_columns weighted_sum_from_feature_columns""",
        f"{_ADAPTERS}columns.layers:",
    ),
    "layers.SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY": f"{_ADAPTERS}columns.crosses:DEFAULT_HASH_KEY",
    **_each(
        "image",
        """angles_to_projective_transforms compose_transforms flat_transforms_to_matrices
        matrices_to_flat_transforms rotate transform translate
        translations_to_projective_transforms""",
        f"{_ADAPTERS}image:",
    ),
    **_each("learn", "ModeKeys RunConfig", f"{_ADAPTERS}learn.run_config:"),
    **_each("learn", "Experiment", f"{_ADAPTERS}learn.experiment:"),
    **_each("learn", "ExportStrategy make_export_strategy", f"{_ADAPTERS}learn.exports:"),
    **_each("learn.learn_runner", "run", f"{_ADAPTERS}learn.experiment:"),
    **_each("learn.monitors", "replace_monitors_with_hooks", f"{_ADAPTERS}learn.run_config:"),
    **_each(
        "learn.utils.saved_model_export_utils", "make_export_strategy", f"{_ADAPTERS}learn.exports:"
    ),
    **_each(
        "lookup",
        """FastHashSpec HasherSpec IdTableWithHashBuckets InitializableLookupTableBase
        KeyValueTensorInitializer LookupInterface MutableHashTable StrongHashSpec
        TableInitializerBase TextFileIdTableInitializer TextFileIndex TextFileInitializer
        TextFileStringTableInitializer index_table_from_file index_to_string_table_from_file""",
        f"{_PYTHON}ops.lookup_ops:",
    ),
    **_each(
        "lookup",
        """HashTable index_table_from_tensor index_to_string index_to_string_table_from_tensor
        string_to_index string_to_index_table_from_file string_to_index_table_from_tensor""",
        f"{_ADAPTERS}lookup:",
    ),
    "lookup.MutableDenseHashTable": f"{_PYTHON}ops.lookup_ops:DenseHashTable",
    "metrics.confusion_matrix": f"{_V1}confusion_matrix",
    **_each("metrics", "set_difference set_intersection set_size set_union", f"{_V1}sets."),
    **_each("opt", "AdaMaxOptimizer LazyAdamOptimizer NadamOptimizer", f"{_ADAPTERS}opt.adam:"),
    **_each("opt", "LARSOptimizer", f"{_ADAPTERS}opt.lars:"),
    **_each("opt", "MovingAverageOptimizer", f"{_ADAPTERS}opt.wrappers:"),
    **_each(
        "opt",
        """AdamWOptimizer DecoupledWeightDecayExtension MomentumWOptimizer
        extend_with_decoupled_weight_decay""",
        f"{_ADAPTERS}opt.weight_decay:",
    ),
    "predictor.from_saved_model": f"{_ADAPTERS}predictor:from_saved_model",
    **_each(
        "rnn",
        """BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell LSTMCell LSTMStateTuple
        MultiRNNCell RNNCell ResidualWrapper""",
        f"{_V1}nn.rnn_cell.",
    ),
    **_each("rnn", "static_bidirectional_rnn static_rnn static_state_saving_rnn", f"{_V1}nn."),
    **_each(
        "rnn",
        """InputProjectionWrapper LSTMBlockCell LayerNormBasicLSTMCell OutputProjectionWrapper
        stack_bidirectional_dynamic_rnn""",
        f"{_ADAPTERS}rnn:",
    ),
    **_each("rnn", "LSTMBlockFusedCell TimeReversedFusedRNN", f"{_ADAPTERS}fused_rnn:"),
    "rnn.LayerRNNCell": f"{_ADAPTERS}rnn:LayerRNNCell",
    "rnn.transpose_batch_time": f"{_PYTHON}ops.rnn:_transpose_batch_time",
    "seq2seq.python.ops.decoder._transpose_batch_time": f"{_PYTHON}ops.rnn:_transpose_batch_time",
    **_each("seq2seq", "gather_tree sequence_loss tile_batch", f"{_ADAPTERS}seq2seq.functions:"),
    **_each(
        "seq2seq",
        """CustomHelper GreedyEmbeddingHelper Helper InferenceHelper SampleEmbeddingHelper
        ScheduledEmbeddingTrainingHelper ScheduledOutputTrainingHelper TrainingHelper""",
        f"{_ADAPTERS}seq2seq.helpers:",
    ),
    **_each(
        "seq2seq",
        "BasicDecoder BasicDecoderOutput Decoder dynamic_decode",
        f"{_ADAPTERS}seq2seq.decoders:",
    ),
    **_each(
        "seq2seq",
        """AttentionMechanism BahdanauAttention BahdanauMonotonicAttention LuongAttention
        LuongMonotonicAttention hardmax monotonic_attention safe_cumprod""",
        f"{_ADAPTERS}seq2seq.attention:",
    ),
    **_each(
        "seq2seq",
        "AttentionWrapper AttentionWrapperState",
        f"{_ADAPTERS}seq2seq.attention_wrapper:",
    ),
    **_each(
        "seq2seq",
        """BeamSearchDecoder BeamSearchDecoderOutput BeamSearchDecoderState
        FinalBeamSearchDecoderOutput""",
        f"{_ADAPTERS}seq2seq.beam_search:",
    ),
    # Private, but models with an attention of their own import them.
    **_each(
        "seq2seq.python.ops.attention_wrapper",
        "_BaseAttentionMechanism _BaseMonotonicAttentionMechanism _maybe_mask_score",
        f"{_ADAPTERS}seq2seq.attention:",
    ),
    **_each(
        "seq2seq.python.ops.attention_wrapper",
        "_compute_attention",
        f"{_ADAPTERS}seq2seq.attention_wrapper:",
    ),
    **_each(
        "stateless",
        """stateless_multinomial stateless_random_normal stateless_random_uniform
        stateless_truncated_normal""",
        f"{_PYTHON}ops.stateless_random_ops:",
    ),
    **_each(
        "summary",
        """always_record_summaries audio create_file_writer flush generic histogram image initialize
        never_record_summaries record_summaries_every_n_global_steps scalar
        should_record_summaries""",
        f"{_PYTHON}ops.summary_ops_v2:",
    ),
    "summary.all_summary_ops": f"{_V1}summary.all_v2_summary_ops",
    **_each(
        "tpu",
        "InputPipelineConfig RunConfig TPUConfig TPUEstimator TPUEstimatorSpec",
        f"{_V1}estimator.tpu.",
    ),
    **_each(
        "tpu",
        """CrossShardOptimizer batch_parallel bfloat16_scope core cross_replica_sum
        initialize_system outside_compilation replicate rewrite shard shutdown_system""",
        f"{_V1}tpu.",
    ),
    **_each("tpu", "DeviceAssignment Topology", f"{_V1}tpu.experimental."),
    "tpu.export_estimator_savedmodel": f"{_ESTIMATOR}tpu.tpu_estimator:export_estimator_savedmodel",
    **_each("tpu", "repeat while_loop", f"{_PYTHON}tpu.training_loop:"),
    **_each(
        "tpu.python.tpu",
        "error_handling tpu_config tpu_context tpu_estimator util",
        f"{_ESTIMATOR}tpu.",
    ),
    **_each(
        "tpu.python.tpu",
        """bfloat16 device_assignment topology tpu tpu_feed tpu_function tpu_optimizer
        training_loop""",
        f"{_PYTHON}tpu.",
    ),
    "tpu.python.ops.tpu_ops": f"{_PYTHON}tpu.ops.tpu_ops",
    "training.HParams": f"{_ADAPTERS}hparams:HParams",
    **_each(
        "training", "GreedyLoadBalancingStrategy byte_size_load_fn", f"{_ADAPTERS}device_setter:"
    ),
    **_each(
        "training",
        """add_gradients_summaries clip_gradient_norms clip_gradient_norms_fn create_train_op
        multiply_gradients train""",
        "tf_slim.training.training:",
    ),
    **_each(
        "training",
        """StopAfterNEvalsHook SummaryAtEndHook checkpoints_iterator evaluate_once
        evaluate_repeatedly get_or_create_eval_step wait_for_new_checkpoint""",
        "tf_slim.training.evaluation:",
    ),
    **_each("util", "make_ndarray make_tensor_proto", _V1),
    "util.constant_value": f"{_V1}get_static_value",
}

# All that these had and NAMES lacks. Code looks an optimizer or a cell up by its name in several
# modules, so these must not claim a name that they never had.
GONE = {
    "": _PACKAGES,
    "opt": """AGNCustomGetter AGNOptimizer AdamGSOptimizer AddSignOptimizer
        DropStaleGradientOptimizer ElasticAverageCustomGetter ElasticAverageOptimizer
        ExternalOptimizerInterface GGTOptimizer LazyAdamGSOptimizer ModelAverageCustomGetter
        ModelAverageOptimizer MultitaskOptimizerWrapper PowerSignOptimizer RegAdagradOptimizer
        ScipyOptimizerInterface ShampooOptimizer VariableClippingOptimizer
        clip_gradients_by_global_norm""",
    "rnn": """AttentionCellWrapper BidirectionalGridLSTMCell CompiledWrapper Conv1DLSTMCell
        Conv2DLSTMCell Conv3DLSTMCell ConvLSTMCell CoupledInputForgetGateLSTMCell EmbeddingWrapper
        FusedRNNCell FusedRNNCellAdaptor GLSTMCell GRUBlockCell GRUBlockCellV2 GridLSTMCell
        HighwayWrapper IndRNNCell IndyGRUCell IndyLSTMCell IntersectionRNNCell LSTMBlockWrapper
        NASCell PhasedLSTMCell SRUCell TimeFreqLSTMCell UGRNNCell best_effort_input_batch_size
        stack_bidirectional_rnn""",
}

BOOSTED_TREES = (
    "TensorFlow has removed the kernels of its tree models. Train the model again with the ydf "
    "package's GradientBoostedTreesLearner or RandomForestLearner, which can export a SavedModel."
)

# What to use in the place of a name that has no successor, by a pattern that its path starts with.
ADVICE = {
    r"(layers|slim)\.\w*column": "Use the columns of tf.feature_column.",
    r"(estimator\.)?boosted_trees|tensor_forest": BOOSTED_TREES,
    r"cudnn_rnn": (
        "CudnnCompatibleLSTMCell and CudnnCompatibleGRUCell compute the same on any device. For "
        "cuDNN's speed, use tf.keras.layers.CuDNNLSTM or CuDNNGRU."
    ),
    r"learn": "Use tf.estimator.",
    r"rnn": "Use a cell of tf.nn.rnn_cell, or a recurrent layer of tf.keras.layers.",
    r"distributions|bayesflow": "Use tensorflow-probability.",
    r"opt": "Use an optimizer of tf.train or tf.keras.optimizers.",
}
