# FFAD on Global Wheat Head Detection: a fifth of the training images is held out.
model: fcos_ffad
backbone: resnet50.tv_in1k
train: wheat/train.csv
val_fraction: 0.2
min_size: 1024
max_size: 1024
epochs: 10
batch_size: 4
model_options:
  max_detections: 300 # an image can hold 190 heads
