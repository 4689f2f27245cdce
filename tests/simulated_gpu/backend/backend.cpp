// A c10d Backend whose calls go to a Python object. Python cannot subclass Backend itself.
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

namespace {

using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<Work>;

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

// A Python object that C++ may drop on any thread, even while Python exits.
struct PythonObject {
  py::object object;

  ~PythonObject() {
    if (Py_IsInitialized() && !Py_IsFinalizing()) {
      py::gil_scoped_acquire gil;
      object = {};
    } else {
      object.release();
    }
  }
};

struct PythonWork : Work, PythonObject {
  bool wait(std::chrono::milliseconds) override {
    py::gil_scoped_acquire gil;
    object.attr("wait")();
    return true;
  }

  // DistributedDataParallel asks for this. It is complete from the start.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    py::gil_scoped_acquire gil;
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(object.attr("result")().cast<Tensors>());
    return future;
  }
};

class PythonBackend : public Backend, PythonObject {
 public:
  PythonBackend(int rank, int size, py::object collectives) : Backend(rank, size) { object = collectives; }

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    return start("broadcast", options.asyncOp, only(tensors), options.rootRank);
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    return start("all_reduce", options.asyncOp, only(tensors), options.reduceOp);
  }

  WorkPtr reduce(Tensors& tensors, const ReduceOptions& options) override {
    return start("reduce", options.asyncOp, only(tensors), options.reduceOp, options.rootRank);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const AllgatherOptions&) override {
    return start("all_gather_into_list", false, outputs.at(0), only(inputs));
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const AllgatherOptions& options) override {
    return start("all_gather", options.asyncOp, output, input);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const AllgatherOptions& options) override {
    return _allgather_base(only(outputs), only(inputs), options);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const ReduceScatterOptions& options) override {
    return start("reduce_scatter", options.asyncOp, output, input, options.reduceOp);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const ReduceScatterOptions& options) override {
    return _reduce_scatter_base(only(outputs), only(inputs), options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const AllToAllOptions& options) override {
    return start("all_to_all", options.asyncOp, output, input, output_splits, input_splits);
  }

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override { return start("send", true, only(tensors), peer); }
  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override { return start("recv", true, only(tensors), peer); }
  WorkPtr barrier(const BarrierOptions&) override { return start("barrier", false); }

  void abort() override {
    py::gil_scoped_acquire gil;
    object.attr("abort")();
  }

  void shutdown() override {
    py::gil_scoped_acquire gil;
    object.attr("shutdown")();
  }

 private:
  static at::Tensor& only(Tensors& tensors) {
    TORCH_CHECK(tensors.size() == 1, "Simulated NCCL takes one tensor a call, and got ", tensors.size());
    return tensors[0];
  }

  template <class... Arguments>
  WorkPtr start(const char* method, bool is_async, Arguments&&... arguments) {
    py::gil_scoped_acquire gil;
    auto work = c10::make_intrusive<PythonWork>();
    work->object = object.attr(method)(arguments...);
    if (!is_async) work->wait({});
    return work;
  }
};

}  // namespace

PYBIND11_MODULE(_simgpu_backend, module) {
  py::class_<PythonBackend, Backend, c10::intrusive_ptr<PythonBackend>>(module, "PythonBackend")
      .def(py::init<int, int, py::object>());
}
