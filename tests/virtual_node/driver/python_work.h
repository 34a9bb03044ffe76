// Python functions as stream work: how PyTorch's own ops run in stream order (torch_streams.py).
#pragma once

// While a host thread waits for a stream, the stream may need the GIL. This gives it up, if need be.
class PythonMayRun {
  public:
    PythonMayRun();
    ~PythonMayRun();

  private:
    void *thread_state = nullptr;
};
