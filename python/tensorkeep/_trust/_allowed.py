"""The fixed lists behind the trust policy. An entry counts only if its library is imported."""

from __future__ import annotations

import re

_ACTIVATIONS = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
]
_TIMM_ACTIVATIONS = [
    "gelu",
    "gelu_tanh",
    "hard_mish",
    "hard_sigmoid",
    "hard_swish",
    "mish",
    "quick_gelu",
    "swish",
]

_SCHEDULES = [
    "lr_scheduler.CyclicLR._exp_range_scale_fn",
    "lr_scheduler.CyclicLR._triangular2_scale_fn",
    "lr_scheduler.CyclicLR._triangular_scale_fn",
    "lr_scheduler.OneCycleLR._annealing_cos",
    "lr_scheduler.OneCycleLR._annealing_linear",
    "swa_utils.SWALR._cosine_anneal",
    "swa_utils.SWALR._linear_anneal",
]
_SCALER_STATE = "amp.grad_scaler._refresh_per_optimizer_state"

# Pure functions, which a module or a scheduler may keep as attributes: the name in a file, and
# where the function is found.
FUNCTIONS: dict[str, str] = {
    **{
        f"{saved}.{name}": f"{found}.{name}"
        for name in _ACTIVATIONS
        for saved, found in [
            ("torch.nn.functional", "torch.nn.functional"),
            ("torch._C._nn", "torch._C._nn"),
            ("torch._C._VariableFunctionsClass", "torch"),
            ("torch", "torch"),
        ]
    },
    **{f"timm.layers.activations.{n}": f"timm.layers.activations.{n}" for n in _TIMM_ACTIVATIONS},
    **{f"torch.optim.{name}": f"torch.optim.{name}" for name in _SCHEDULES},
    **{f"{old}.{_SCALER_STATE}": f"torch.{_SCALER_STATE}" for old in ("torch", "torch.cuda")},
    "torchvision.ops.boxes.box_iou": "torchvision.ops.boxes.box_iou",
}

# from_pretrained leaves a record on the model of how it converted the saved weights.
_CONVERSIONS = [
    "Chunk",
    "Concatenate",
    "Conv3dToLinear",
    "GroupWeightRename",
    "Interleave",
    "LinearToConv3d",
    "MergeModulelist",
    "PermuteForRope",
    "PrefixChange",
    "Split",
    "SplitModulelist",
    "Transpose",
    "WeightConverter",
    "WeightRenaming",
]

# Classes that hold settings and are filled like dataclasses.
HELPERS = frozenset(
    [
        "torch.nn.utils.weight_norm.WeightNorm",
        "torch.nn.utils.spectral_norm.SpectralNorm",
        "torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook",
        "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
        "torch.nn.utils.prune.CustomFromMask",
        "torch.nn.utils.prune.Identity",
        "torch.nn.utils.prune.L1Unstructured",
        "torch.nn.utils.prune.LnStructured",
        "torch.nn.utils.prune.PruningContainer",
        "torch.nn.utils.prune.RandomStructured",
        "torch.nn.utils.prune.RandomUnstructured",
        "torchvision.models.detection._utils.BalancedPositiveNegativeSampler",
        "torchvision.models.detection._utils.BoxCoder",
        "torchvision.models.detection._utils.BoxLinearCoder",
        "torchvision.models.detection._utils.Matcher",
        "torchvision.models.detection._utils.SSDMatcher",
        "torchvision.ops.poolers.LevelMapper",
        "transformers.generation.configuration_utils.GenerationConfig",
        *(f"transformers.core_model_loading.{name}" for name in _CONVERSIONS),
        "lightning.fabric.utilities.data.AttributeDict",
        "lightning.pytorch.utilities.parsing.AttributeDict",
        "lightning_fabric.utilities.data.AttributeDict",
        "pytorch_lightning.utilities.parsing.AttributeDict",
    ]
)

# torch's hook bookkeeping, whose __setstate__ only makes weak references.
HOOKS = frozenset(["torch.nn.modules.module._WrappedHook", "torch.utils.hooks.RemovableHandle"])

# These would import the module that the file names. Our version only looks it up.
KERNEL_LAYERS = frozenset(
    [
        "kernels._internals.layer.layer._rebuild_kernel_func",
        "kernels.layer.layer._rebuild_kernel_func",
    ]
)

# The methods of a module that may be kept as bound methods.
METHODS = re.compile(r"forward\w*|prepare_inputs_for_generation|_infer_parameters|_lazy_load_hook")

# Modules whose behaviour is source text, compiled code or a remote call from the file.
RUN_CODE = (
    "torch.fx.graph_module.GraphModule",
    "torch.jit._script.ScriptModule",
    "torch.distributed.nn.api.remote_module._RemoteModule",
    "torch._dynamo.eval_frame.OptimizedModule",
)

# They make a class from code in the file.
CLASS_MAKERS = (
    "cloudpickle.cloudpickle._make_skeleton_class",
    "cloudpickle.cloudpickle._make_skeleton_enum",
    "dill._dill._create_type",
)
