"""Moving whole models in and out of files in one process."""

import torch

from shardwise.checkpoint.export import export_weights
from shardwise.checkpoint.init_from import open_source
from shardwise.checkpoint.names import first_names, stored_tensors
from shardwise.distributed.world import World
from shardwise.spec.shard import ShardSpec


def alone():
    return World(torch.device("cpu"))


def tensors_once(model):
    tensors = stored_tensors(model)
    return {first: tensors[first].detach() for first in first_names(tensors).values()}


def export(model, path):
    export_weights(path, model, iter(tensors_once(model).items()), alone())


def read_all(model, init_from=None, seed=0):
    source = open_source(model, init_from, seed, alone())
    weights = {
        name: source.read(name, ShardSpec(tuple(each.shape))) for name, each in model.named_parameters()
    }
    return weights | source.buffers()


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **settings))
