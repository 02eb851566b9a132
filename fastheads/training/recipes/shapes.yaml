# What `fastheads train` runs when it is given no data: a narrow model, from scratch.
model: faster_rcnn_codh
backbone: resnet10t
pretrained: false
min_size: 128
max_size: 128
epochs: 4
batch_size: 4
optimizer: adamw
lr: 0.002
model_options:
  channels: 64
