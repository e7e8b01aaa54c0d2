// Runs the package of export_package.py with libtorch alone: run_package model.pt2 LENGTH
#include <ATen/ops/arange.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " PACKAGE LENGTH\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader package(argv[1]);
  const at::Device device(package.get_metadata().at("AOTI_DEVICE_KEY"));
  const int64_t heads = 2, length = std::stoll(argv[2]), head_dim = 64;

  const at::Tensor ramp = at::arange(heads * length * head_dim, device).view({1, heads, length, head_dim});
  const at::Tensor out = package.run({ramp.sin(), ramp.cos(), ramp.mul(0.01).sin()}).at(0);
  std::cout << "mean absolute output: " << out.abs().mean().item<double>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
