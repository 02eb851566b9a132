# FFAD's 180,000 steps at a total batch of 8 are 12 epochs. The default rate scales to 0.005 there.
model: fcos_ffad
backbone: resnet50.tv_in1k
train: coco/annotations/instances_train2017.json
val: coco/annotations/instances_val2017.json
images: coco/train2017
val_images: coco/val2017
epochs: 12
batch_size: 2
model_options: # the paper's, and not fitted to the data
  max_detections: 100
