"""An onnxruntime script with one import changed: python drop_in.py MODEL.onnx"""

import sys

import numpy as np

import wgpu_ep as ort  # was: import onnxruntime as ort

options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
options.enable_profiling = True
session = ort.InferenceSession(sys.argv[1], options, providers=ort.get_available_providers())

print("graph:", session.get_modelmeta().graph_name)
print("inputs:", [(each.name, each.type, each.shape) for each in session.get_inputs()])

ids = np.arange(1, 9).reshape(1, 8)
tokens = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
output = session.run(None, {each.name: tokens[each.name] for each in session.get_inputs()})[0]

print("first token:", output[0, 0, :4].tolist())
print("providers:", session.get_providers())
print("profile:", session.end_profiling())
