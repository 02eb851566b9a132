// out_t[p] = bias + sum over taps k of mask_t[k, p] * W_k . bilinear(input, p + tap k + offset_t)
//
// The kernels sample and torch multiplies. One task samples first, into columns that are then
// multiplied by the weight. Two tasks project first: the map is multiplied by each tap's weight
// once, and both sample the result. Either way the work is cut into pieces whose scratch fits the
// limit: whole images if one fits, and otherwise rows of an image, or parts of a row.
#include <optional>

#include "cuda/deform/launchers.h"
#include "cuda/transpose.h"

namespace fastheads::cuda {
namespace {

struct Piece {
  Index image, images, top, rows, left, columns;

  Index positions() const { return images * rows * columns; }
  Tensor of_input(const Tensor& maps) const { return narrowed(maps, 0, image, images); }
  Tensor of_output(const Tensor& maps) const {
    return narrowed(narrowed(of_input(maps), 2, top, rows), 3, left, columns);
  }

  // The piece's part of a call, or of its gradients, with `tasks` tasks from `first_task`.
  DeformCall of_call(const DeformCall& call, int first_task, int tasks) const {
    DeformCall part = call;
    part.input = of_input(call.input);
    part.tasks = tasks;
    for (int task = 0; task < tasks; ++task) {
      part.offsets[task] = of_output(call.offsets[first_task + task]);
      part.masks[task] = of_output(call.masks[first_task + task]);
    }
    part.padding[0] -= int(top * call.stride[0]), part.padding[1] -= int(left * call.stride[1]);
    return part;
  }
};

// Scratch memory, in elements for each image and each position of a piece.
struct Need {
  Tensor* tensor;
  DType dtype;
  Index per_image, per_position;
};

class Pass {
 public:
  // In a forward pass, `grads` is empty and `outputs` are written. Otherwise they are gradients.
  Pass(const DeformCall& call, const Tensors& outputs, const DeformCall* grads, Torch& torch)
      : call_(call),
        outputs_(outputs),
        grads_(grads ? *grads : DeformCall{}),
        is_backward_(grads),
        torch_(torch),
        shape_(call),
        dtype_(call.input.dtype),
        projected_(projecting_pays()) {
    if (projected_ && bytes_for_one_image() > workspace_.room(torch, 4 * weight_bytes())) {
      projected_ = false;
    }
    reserve_parameters();
    choose_pieces();
    workspace_.allocate(torch, dtype_);
  }

  void run() {
    for (Index image = 0; image < shape_.batch; image += most_.images) {
      for (Index top = 0; top < shape_.out_height; top += most_.rows) {
        for (Index left = 0; left < shape_.out_width; left += most_.columns) {
          piece_ = {image, lesser(most_.images, shape_.batch - image),
                    top,   lesser(most_.rows, shape_.out_height - top),
                    left,  lesser(most_.columns, shape_.out_width - left)};
          for (task_ = 0; task_ < call_.tasks; task_ += tasks_at_once()) {
            is_backward_ ? backward_piece() : forward_piece();
          }
        }
      }
    }
  }

 private:
  // Projecting costs as much as sampling one task first, unless a stride skips most of the map.
  bool projecting_pays() const {
    return call_.tasks == 2 && shape_.groups == 1 && shape_.offset_groups == 1 &&
           shape_.channels >= 32 && shape_.taps <= kMostProjectedTaps &&
           2 * shape_.cells() <= 3 * shape_.out_cells();
  }

  int tasks_at_once() const { return projected_ ? call_.tasks : 1; }
  Index weight_bytes() const { return element_count(call_.weight) * item_bytes(dtype_); }

  bool wants_coordinates(int first_task, int tasks) const {
    for (int task = first_task; task < first_task + tasks; ++task) {
      if (grads_.offsets[task] || grads_.masks[task]) return true;
    }
    return false;
  }
  bool reads_input() const {
    return !is_backward_ || grads_.weight || wants_coordinates(0, call_.tasks);
  }
  bool gathers() const { return grads_.input || (projected_ && grads_.weight); }

  std::vector<Need> needs() {
    const Index map = shape_.cells() * shape_.channels, outs = shape_.out_channels;
    std::vector<Need> needs;
    needs.push_back(projected_ ? Need{&samples_, dtype_, shape_.cells() * shape_.taps * outs, 0}
                               : Need{&samples_, dtype_, 0, shape_.taps * shape_.channels});
    if (reads_input() && !is_pixels(call_.input)) needs.push_back({&input_, dtype_, map, 0});
    if (grads_.input && !is_pixels(grads_.input)) needs.push_back({&grad_input_, dtype_, map, 0});
    for (int task = 0; task < call_.tasks; ++task) {
      if (!is_pixels(outputs_[task])) needs.push_back({&output_[task], dtype_, 0, outs});
    }
    if (!gathers()) return needs;
    const Index samples = Index(tasks_at_once()) * shape_.offset_groups * shape_.taps;
    needs.push_back(
        {&lists_.starts, DType::kInt32, SampleLists::start_count(shape_, projected_, 1), 0});
    needs.push_back({&lists_.keys, DType::kInt32, 0, samples});
    needs.push_back(
        {&lists_.entries, DType::kInt32, 0, samples * SampleLists::entry_words(dtype_)});
    return needs;
  }

  static Index bytes(const std::vector<Need>& needs, Index images, Index positions) {
    Index total = 0;
    for (const Need& need : needs) {
      total += (need.per_image * images + need.per_position * positions) * item_bytes(need.dtype);
    }
    return total;
  }
  Index bytes_for_one_image() { return bytes(needs(), 1, shape_.out_cells()); }

  void reserve_parameters() {
    const Index weights = element_count(call_.weight);
    // float32 products may be made of three TF32 ones, which need both factors contiguous along
    // the sum. So the backward product gets the weight transposed.
    const bool transposes = is_backward_ && dtype_ == DType::kFloat32;
    if (transposes) workspace_.reserve(transposed_weight_, dtype_, weights);
    if (!transposes || projected_) workspace_.reserve(weight_, dtype_, weights);
    if (grads_.weight) workspace_.reserve(weight_grad_, dtype_, weights);
    const bool reads_bias_in_place =
        is_plain_vector(call_.bias, dtype_) && is_pixels(as_pixels(call_.bias, 1, 1, 1, 1));
    if (!is_backward_ && call_.bias && !reads_bias_in_place) {
      workspace_.reserve(bias_, dtype_, shape_.out_channels);
    }
    weight_sum_.emplace(grads_.weight, workspace_);
  }

  void choose_pieces() {
    const std::vector<Need> all = needs();
    const Index images = workspace_.room(torch_) / bytes(all, 1, shape_.out_cells());
    most_ = {0, even_share(shape_.batch, images), 0, shape_.out_height, 0, shape_.out_width};
    if (images == 0 && !projected_) {
      const Index positions = workspace_.room(torch_, bytes(all, 1, 0)) / bytes(all, 0, 1);
      most_.rows = even_share(shape_.out_height, positions / shape_.out_width);
      most_.columns = even_share(shape_.out_width, positions);
    }
    for (const Need& need : all) {
      workspace_.reserve(*need.tensor, need.dtype,
                         need.per_image * most_.images + need.per_position * most_.positions());
    }
  }

  bool starts_images() const { return piece_.top == 0 && piece_.left == 0 && task_ == 0; }
  bool ends_images() const {
    return piece_.top + piece_.rows == shape_.out_height &&
           piece_.left + piece_.columns == shape_.out_width &&
           task_ + tasks_at_once() == call_.tasks;
  }

  // The weight as [out, tap, channel] or, if projected, [tap, out, channel].
  Tensor by_tap(const Tensor& memory) const {
    const Index* size = call_.weight.size;
    const Index out = projected_ ? size[1] : shape_.taps * size[1];
    const Index tap = projected_ ? size[0] * size[1] : size[1];
    return strided(memory, {size[0], size[1], size[2], size[3]}, {out, 1, size[3] * tap, tap});
  }

  // That as a matrix, or one for each group.
  Tensor weight_matrix(const Tensor& memory) const {
    const Index rows = shape_.group_out_channels * (projected_ ? shape_.taps : 1);
    const Index length = shape_.group_channels * (projected_ ? 1 : shape_.taps);
    return by_group(memory, rows, length, rows * length, length);
  }

  // The same matrix for the backward product, in the transposed copy if there is one.
  Tensor backward_weight_matrix() const {
    if (!transposed_weight_) return weight_matrix(weight_);
    Tensor matrix = weight_matrix(transposed_weight_);
    matrix.stride[matrix.rank - 2] = 1;
    matrix.stride[matrix.rank - 1] = shape_.out_channels * (projected_ ? shape_.taps : 1);
    if (matrix.rank == 3) matrix.stride[0] = shape_.group_out_channels;
    return matrix;
  }

  void add_transposed_weight(Transposes& transposes) const {
    Tensor planes = call_.weight;
    std::swap(planes.size[0], planes.size[1]), std::swap(planes.stride[0], planes.stride[1]);
    const Index outs = shape_.out_channels;
    const Index channel = projected_ ? shape_.taps * outs : outs;
    const Index tap = projected_ ? outs : shape_.group_channels * outs;
    transposes.add(planes, strided(transposed_weight_, {1, 1, 1, 1}, {channel, 1, 0, tap}));
  }

  Tensor by_group(const Tensor& memory, Index rows, Index length, Index group_stride,
                  Index row_stride) const {
    if (shape_.groups == 1) return strided(memory, {rows, length}, {row_stride, 1});
    return strided(memory, {shape_.groups, rows, length}, {group_stride, row_stride, 1});
  }

  // Dense [rows, channels] as a matrix for each group's channels.
  Tensor matrix(const Tensor& memory, Index rows, Index channels) const {
    return by_group(memory, rows, channels / shape_.groups, channels / shape_.groups, channels);
  }
  Tensor map_matrix(const Tensor& pixels) const {
    return matrix(pixels, piece_.images * shape_.cells(), shape_.channels);
  }
  Tensor output_matrix() const {
    return matrix(output_pixels(task_), piece_.positions(), shape_.out_channels);
  }
  Tensor samples_matrix() const {
    return projected_
               ? matrix(samples_, piece_.images * shape_.cells(), shape_.taps * shape_.out_channels)
               : matrix(samples_, piece_.positions(), shape_.taps * shape_.channels);
  }

  Tensor input_pixels() const { return staged(piece_.of_input(call_.input), input_); }
  Tensor output_pixels(int task) const {
    return staged(piece_.of_output(outputs_[task]), output_[task]);
  }
  void add_outputs(Transposes& transposes) const {
    for (int task = task_; task < task_ + tasks_at_once(); ++task) {
      transposes.pair(piece_.of_output(outputs_[task]), output_pixels(task));
    }
  }

  Transposes operands_to_prepare() const {
    Transposes transposes(dtype_);
    if (!starts_images()) return transposes;
    if (input_) transposes.add(piece_.of_input(call_.input), input_pixels());
    if (piece_.image > 0) return transposes;
    if (weight_) transposes.add(call_.weight, by_tap(weight_));
    if (transposed_weight_) add_transposed_weight(transposes);
    transposes.add_vector(call_.bias, bias_);
    return transposes;
  }

  // Unless projected, `map` is what is sampled.
  Sampling sampling(const Tensor& map) const {
    const DeformCall part = piece_.of_call(call_, task_, tasks_at_once());
    Sampling s{DeformShape(part), projected_, dtype_, part.tasks};
    s.channels = int(projected_ ? shape_.out_channels : shape_.channels);
    s.group_channels = s.channels / shape_.groups;
    s.offset_group_channels = s.channels / shape_.offset_groups;
    s.cells = projected_ ? samples_.data : map.data;
    for (int task = 0; task < part.tasks; ++task) {
      s.offsets[task] = part.offsets[task], s.masks[task] = part.masks[task];
      s.rows[task] = projected_ ? output_pixels(task).data : samples_.data;
    }
    return s;
  }

  void project() const {
    torch_.multiply(map_matrix(input_pixels()), transposed(weight_matrix(weight_)), {},
                    samples_matrix());
  }

  void forward_piece() const {
    const Stream stream = torch_.stream;
    const Tensor bias = bias_ ? bias_ : call_.bias;
    operands_to_prepare().to_pixels(stream);
    if (projected_) project();
    sample(sampling(input_pixels()), projected_ ? bias : Tensor{}, false, stream);
    if (!projected_) {
      const Tensor biases = shape_.groups == 1 ? bias : matrix(bias, 1, shape_.out_channels);
      torch_.multiply(samples_matrix(), transposed(weight_matrix(weight_)), biases,
                      output_matrix());
    }
    Transposes results(dtype_);
    add_outputs(results);
    results.to_planes(stream);
  }

  void backward_piece() {
    const bool coordinates = wants_coordinates(task_, tasks_at_once());
    if (!reads_input() && !grads_.input) return;
    Transposes operands = operands_to_prepare();
    add_outputs(operands);
    if (gathers()) {
      operands.clear(lists_.starts.data,
                     4 * SampleLists::start_count(shape_, projected_, piece_.images));
    }
    operands.to_pixels(torch_.stream);
    const Sampling reading = sampling(input_pixels());
    if (gathers()) sort_samples(reading, lists_, torch_.stream);
    const Tensor grad_input = piece_.of_input(grads_.input);
    const Tensor grad_pixels = staged(grad_input, grad_input_);
    projected_ ? project_first_backward(reading, coordinates, grad_pixels)
               : sample_first_backward(reading, coordinates, grad_pixels);

    Transposes results(dtype_);
    if (grad_input && ends_images()) results.pair(grad_input, grad_pixels);
    if (grads_.weight) {
      const bool is_last = ends_images() && piece_.image + piece_.images == shape_.batch;
      const auto [target, addend] = weight_sum_->next(is_last);
      results.add(target, by_tap(weight_grad_), addend);
    }
    results.to_planes(torch_.stream);
  }

  void find_coordinate_grads(const Sampling& reading) const {
    coordinate_grads(reading, piece_.of_call(grads_, task_, tasks_at_once()),
                     call_.flat_at_minus_one, torch_.stream);
  }

  // `samples_` holds the columns' gradient, and then the columns.
  void sample_first_backward(const Sampling& reading, bool coordinates, const Tensor& grad) const {
    if (grad || coordinates) {
      torch_.multiply(output_matrix(), backward_weight_matrix(), {}, samples_matrix());
    }
    if (grad) gather(sampling(grad), lists_, !starts_images(), torch_.stream);
    if (coordinates) find_coordinate_grads(reading);
    if (!grads_.weight) return;
    if (!coordinates) sample(reading, {}, true, torch_.stream);
    torch_.multiply(transposed(output_matrix()), samples_matrix(), {}, weight_matrix(weight_grad_));
  }

  // `samples_` holds the projection, and then its gradient.
  void project_first_backward(const Sampling& reading, bool coordinates, const Tensor& grad) const {
    if (coordinates) project(), find_coordinate_grads(reading);
    if (gathers()) gather(reading, lists_, false, torch_.stream);
    if (grad) torch_.multiply(samples_matrix(), backward_weight_matrix(), {}, map_matrix(grad));
    if (!grads_.weight) return;
    torch_.multiply(transposed(samples_matrix()), map_matrix(input_pixels()), {},
                    weight_matrix(weight_grad_));
  }

  const DeformCall& call_;
  const Tensors& outputs_;
  const DeformCall grads_;
  const bool is_backward_;
  Torch& torch_;
  const DeformShape shape_;
  const DType dtype_;
  bool projected_;
  Piece most_, piece_;
  int task_;

  // Scratch. The copies of operands are defined only where those cannot be used as they lie.
  Workspace workspace_;
  Tensor samples_, weight_, transposed_weight_, weight_grad_, bias_;
  Tensor input_, grad_input_, output_[kMaxTasks];
  SampleLists lists_;
  std::optional<GradientSum> weight_sum_;
};

}  // namespace

void forward(const DeformCall& call, const Tensors& outputs, Torch& torch) {
  Pass(call, outputs, nullptr, torch).run();
}

void backward(const DeformCall& call, const Tensors& grad_outputs, const DeformCall& grads,
              Torch& torch) {
  for (int task = 0; grads.bias && task < call.tasks; ++task) {
    torch.sum_bias_grad(grad_outputs[task], grads.bias, task > 0);
  }
  Pass(call, grad_outputs, &grads, torch).run();
}

}  // namespace fastheads::cuda
