"""The frontend has RETURNN's signatures, and its random ops have the same distributions."""

import importlib
import inspect
import pkgutil
import re

import numpy as np
import pytest
import returnn.frontend as rf
import torch
from returnn.frontend.decoder.transformer import TransformerDecoder
from returnn.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder
from returnn.tensor import Dim

from tests.support.frameworks import ROOT
from tests.support.harness import use_behavior_version

RITORNO_ONLY = {"set_behavior_version", "TensorArray", "rope_base", "conversions", "checkpoint", "custom_kernels"}
RITORNO_ONLY |= {"transducer_loss", "Automaton", "full_sum_loss", "best_path", "ctc_automaton", "hmm_automaton"}
RITORNO_ONLY |= {"pruned_transducer_loss", "streaming_conformer", "NeuralCache"}
RITORNO_ONLY |= {"CausalConv1d", "CausalConv2d", "RelPosChunkedSelfAttention", "prepend_cache", "random_chunk_size"}
NOT_BUILT_BY_USERS = {"RemovableHandle", "TensorLayout", "global_backend", "Op", "_DimExtra", "_TensorExtra"}
# Ritorno resolves the defaults of these parameters later, to RETURNN's values.
DEFERRED_DEFAULTS = {"activation", "query_offset", "scale", "mask_cpu"}


def get_public_names():
    from ritorno.compat.names import MODEL_MODULES, SAME_MODULES

    names = {name: importlib.import_module(name).__all__ for name in SAME_MODULES}
    return names | {name: " ".join(homes.values()).split() for name, homes in MODEL_MODULES.items()}


def get_signatures(names):
    """Return the parameters of each function, constructor and `__call__`, with their kinds and simple defaults."""
    found = {}
    for module_name in names:  # RETURNN's packages do not import all their sub-modules
        importlib.import_module(module_name)
    for module_name, members in names.items():
        for name in set(members) - RITORNO_ONLY - NOT_BUILT_BY_USERS:
            member = getattr(importlib.import_module(module_name), name, None) or getattr(rf, name)
            functions = [member.__init__, member.__call__] if isinstance(member, type) else [member]
            for index, function in enumerate(filter(inspect.isfunction, functions)):
                found[module_name, name, function.__name__ == "__call__" or bool(index)] = {
                    item.name: (item.kind.name, item.default if isinstance(item.default, int | float | str) else None)
                    for item in inspect.signature(function).parameters.values()
                }
    return found


def has_var_arguments(parameters):
    return any(kind.startswith("VAR") for kind, _ in parameters.values())


def read_documented_gaps():
    page = (ROOT / "docs/compatibility.md").read_text()
    return set(re.findall(r"\w+", page[page.index("## Frontend names") :].split("\n## ")[0]))


def test_parameters_have_returnns_names_order_and_defaults(ritorno, returnn):
    names = ritorno.call(get_public_names)
    ours, theirs = ritorno.call(get_signatures, names), returnn.call(get_signatures, names)
    gaps = read_documented_gaps()
    differences = []
    for key in ours.keys() & theirs.keys():
        mine, other = ours[key], theirs[key]
        positional = [name for name, (kind, _) in mine.items() if kind == "POSITIONAL_OR_KEYWORD"]
        if positional != list(other)[: len(positional)] and not has_var_arguments(other):
            differences.append((key, "order", positional))
        for name, (kind, default) in mine.items():
            if name not in other:
                if not (has_var_arguments(other) or kind.startswith("VAR") or name in RITORNO_ONLY):
                    differences.append((key, name, "is not RETURNN's"))
            elif default != other[name][1] and name not in DEFERRED_DEFAULTS:
                differences.append((key, name, default, other[name][1]))
        public = {name for name, (kind, _) in other.items() if not name.startswith("_") and not kind.startswith("VAR")}
        missing = public - mine.keys() - gaps
        if missing and not has_var_arguments(mine):
            differences.append((key, "lacks", missing))
    assert len(ours.keys() & theirs.keys()) > 400
    assert not differences, "\n".join(map(str, sorted(differences)))


def get_returnn_exports():
    """Return each module's `__all__`, or else the names that it defines."""
    found = {}
    for info in pkgutil.walk_packages(rf.__path__, "returnn.frontend."):
        if "._" not in info.name:
            module = importlib.import_module(info.name)
            own = [name for name, x in vars(module).items() if getattr(x, "__module__", "") == info.name]
            found[info.name] = [name for name in getattr(module, "__all__", own) if name[0] != "_" and name != "T"]
    return found


def test_each_of_returnns_names_exists_or_is_documented_as_missing(returnn):
    missing = []
    for module, names in returnn.call(get_returnn_exports).items():
        if module.rpartition(".")[2] not in read_documented_gaps():
            missing += [name for name in names if not hasattr(importlib.import_module(module), name)]
    assert not set(missing) - read_documented_gaps()


def get_subclass_pairs(names):
    classes = {}
    for module_name, members in names.items():
        module = importlib.import_module(module_name)
        for name in set(members) - RITORNO_ONLY:
            member = getattr(module, name, None)
            if isinstance(member, type) and not name.endswith(("Func", "_backend")):
                classes[name] = member
    return {(name, base) for name in classes for base in classes if issubclass(classes[name], classes[base])}


def test_the_same_classes_are_subclasses_of_each_other(ritorno, returnn):
    names = ritorno.call(get_public_names)
    assert ritorno.call(get_subclass_pairs, names) == returnn.call(get_subclass_pairs, names)


def measure_initial_weights():
    with use_behavior_version(38, {}):
        rf.set_random_seed(1)
        mel, model = Dim(80), rf.Module()
        front = ConformerConvSubsample(mel, out_dims=[128, 32], filter_sizes=[3, 3], strides=[2, 2])
        model.encoder = ConformerEncoder(mel, Dim(256), num_layers=2, input_layer=front)
        model.decoder = TransformerDecoder(model.encoder.out_dim, Dim(300), Dim(128), num_layers=2)
        initializers = [rf.init.He(), rf.init.HeUniform(), rf.init.Normal(0.3), rf.init.Normal(0.3, truncated=False)]
        initializers += [rf.init.VarianceScaling(2.0, "fan_out", "untruncated_normal")]
        for index, initializer in enumerate(initializers):
            setattr(model, f"plain{index}", rf.Parameter([Dim(100), Dim(300)], initial=initializer))
    values = {name: parameter.raw_tensor.detach().flatten() for name, parameter in model.named_parameters()}
    return {name: [x.mean().item(), x.std().item(), x.abs().quantile(0.99).item()] for name, x in values.items()}


def test_initial_weights_have_the_same_distributions(ritorno, returnn):
    ours, theirs = ritorno.call(measure_initial_weights), returnn.call(measure_initial_weights)
    assert list(ours) == list(theirs)
    for name, (mean, std, quantile) in theirs.items():
        assert ours[name][0] == pytest.approx(mean, abs=0.3 * std), name
        assert ours[name][1:] == pytest.approx([std, quantile], rel=0.08), name


def measure_masked_shares(version, step):
    """Return the shares of frames and of features that SpecAugment masks, for each sequence length."""
    with use_behavior_version(version, {}):
        rf.set_random_seed(1)
        rf.init_train_step_run_ctx(train_flag=True, step=step)
        batch, features, lengths = Dim(3000), Dim(20), torch.tensor([30, 120, 450], dtype=torch.int32)
        time = Dim(rf.convert_to_tensor(lengths.repeat(1000), dims=[batch]))
        ones = rf.ones([batch, time, features], feature_dim=features)
        masked = rf.audio.specaugment(ones, spatial_dim=time, max_consecutive_spatial_dims=8).raw_tensor == 0
    real = [masked[index::3, :length] for index, length in enumerate(lengths)]
    return [[x.all(2).float().mean().item(), x.all(1).float().mean().item()] for x in real]


@pytest.mark.parametrize(("version", "step"), [(38, 0), (38, 1500), (38, 2000), (27, 2000)])
def test_specaugment_masks_the_same_share(ritorno, returnn, version, step):
    np.testing.assert_allclose(
        *(side.call(measure_masked_shares, version, step) for side in (ritorno, returnn)), rtol=0.15
    )


def measure_dropout_noise(version, switches):
    """Return the mean and std of an output under attention dropout and dropout, and the std of its batch mean."""
    with use_behavior_version(version, switches):
        rf.set_random_seed(1)
        rf.init_train_step_run_ctx(train_flag=True)
        batch, time, features = Dim(8), Dim(6), Dim(4)
        ones = rf.ones([batch, time, features], feature_dim=features)
        axis = rf.dropout_broadcast_default() and features
        samples = [
            (
                rf.dot_attention(ones, ones, ones, key_dim=features, axis=time, att_dropout=0.3),
                rf.dropout(ones, 0.3, axis=axis),
            )
            for _ in range(1000)
        ]
    stacked = [torch.stack([x.raw_tensor for x in column]) for column in zip(*samples, strict=True)]
    return [[x.mean().item(), x.std().item(), x.mean(1).std().item()] for x in stacked]


@pytest.mark.parametrize(
    ("version", "switches"),
    [(18, {}), (19, {}), (38, {"rf_att_dropout_broadcast": True}), (18, {"rf_dropout_broadcast": False})],
)
def test_dropout_broadcasts_its_masks_over_the_same_dims(ritorno, returnn, version, switches):
    np.testing.assert_allclose(
        *(side.call(measure_dropout_noise, version, switches) for side in (ritorno, returnn)), rtol=0.1
    )


def measure_regulariser_noise(switches):
    """Return the mean and std of an output under zoneout and weight noise, and the std of its batch mean."""
    with use_behavior_version(38, switches):
        rf.init_train_step_run_ctx(train_flag=True)
        batch, time, features = Dim(8), Dim(3), Dim(4)
        lstm = rf.ZoneoutLSTM(features, features, zoneout_factor_cell=0.3, zoneout_factor_output=0.4)
        linear = rf.Linear(features, features)
        for parameter in *lstm.parameters(), *linear.parameters():
            parameter.assign(0.2)
        rf.weight_noise(rf.weight_dropout(linear, "weight", drop_prob=0.3), "bias", std=0.1)
        ones, start = rf.ones([batch, time, features]), lstm.default_initial_state(batch_dims=[batch])
        rf.set_random_seed(1)
        samples = [(lstm(ones, state=start, spatial_dim=time)[1].h, linear(ones)) for _ in range(500)]
    stacked = [torch.stack([x.raw_tensor for x in column]) for column in zip(*samples, strict=True)]
    return [[x.mean().item(), x.std().item(), x.mean(1).std().item()] for x in stacked]


@pytest.mark.parametrize("switches", [{}, {"rf_dropout_broadcast": False}])
def test_regularisers_add_the_same_amount_of_noise(ritorno, returnn, switches):
    np.testing.assert_allclose(
        *(side.call(measure_regulariser_noise, switches) for side in (ritorno, returnn)), rtol=0.1
    )


def measure_random_tensors():
    with use_behavior_version(38, {}):
        rf.set_random_seed(1)
        many, few = Dim(20_000), Dim(4)
        probs = rf.softmax(rf.range_over_dim(few, dtype="float32"), axis=few)
        samples = [
            rf.random_uniform([many], minval=-1.0, maxval=2.0),
            rf.random_uniform([many], sparse_dim=Dim(100)),
            rf.random_normal([many], mean=1.0, stddev=0.5, static=True),
            rf.random_truncated_normal([many], stddev=0.5),
            rf.random_choice_with_replacement([many], probs=probs, axis=few),
            rf.random_choice_without_replacement(
                log_probs=rf.expand_dim(rf.log(probs), many), axis=few, num_samples_dim=Dim(2)
            ),
            rf.reduce_mean(
                rf.audio.random_mask(
                    rf.ones([many, time := Dim(20), few]),
                    mask_axis=time,
                    broadcast_axis=few,
                    min_num=1,
                    max_num=3,
                    max_dims=4,
                    mask_value=0.5,
                ),
                axis=time,
            ),
        ]
    values = [x.raw_tensor.float() for x in samples]
    return [x.dtype for x in samples], [[x.mean().item(), x.std().item(), x.quantile(0.9).item()] for x in values]


def test_random_tensors_have_the_same_distributions(ritorno, returnn):
    (dtypes, ours), (same_dtypes, theirs) = ritorno.call(measure_random_tensors), returnn.call(measure_random_tensors)
    assert dtypes == same_dtypes
    np.testing.assert_allclose(ours, theirs, rtol=0.03, atol=0.02)
