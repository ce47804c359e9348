// Flags the boxes of one photo with a YOLO that `model.export_onnx` wrote, using nothing but ONNX Runtime.
//
//   make example
//   .venv-cpp/bin/flag_boxes model.onnx photo.ppm
//
// Each line has the verdict, the label, the confidence, the p-value and the corners in the photo's pixels.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

// The graph's metadata has these under `preparation`.
constexpr int kSize = 640, kMultipleOf = 32;
constexpr float kPadding = 114 / 255.f;

struct Photo {
  int width = 0, height = 0;
  std::vector<unsigned char> rgb;

  // Bilinear, between the pixels' centres, as OpenCV resizes.
  float at(float x, float y, int channel) const {
    x = std::clamp(x - 0.5f, 0.f, width - 1.f), y = std::clamp(y - 0.5f, 0.f, height - 1.f);
    const int left = x, top = y, right = std::min(left + 1, width - 1), bottom = std::min(top + 1, height - 1);
    const auto along = [&](int row) {
      return std::lerp(float(rgb[3 * (row * width + left) + channel]), float(rgb[3 * (row * width + right) + channel]), x - left);
    };
    return std::lerp(along(top), along(bottom), y - top) / 255;
  }
};

// A robot takes its frames from the camera. This reads the one format that needs no library.
Photo read_ppm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  Photo photo;
  int white = 0;
  file >> magic >> photo.width >> photo.height >> white;
  if (magic != "P6" || white != 255 || std::min(photo.width, photo.height) < 1 || std::max(photo.width, photo.height) > 16384)
    throw std::runtime_error(path + " is not a binary PPM file with 8 bits a channel");
  photo.rgb.resize(3 * photo.width * photo.height);
  if (!file.ignore().read(reinterpret_cast<char*>(photo.rgb.data()), photo.rgb.size()))
    throw std::runtime_error(path + " is cut short");
  return photo;
}

// The photo, scaled to kSize and centred in the smallest input that the network takes.
struct Letterbox {
  float gain;
  int width, height, left, top;
  std::vector<float> pixels;  // channel by channel

  explicit Letterbox(const Photo& photo) : gain(float(kSize) / std::max(photo.width, photo.height)) {
    const int columns = std::lround(photo.width * gain), rows = std::lround(photo.height * gain);
    const auto rounded_up = [](int side) { return (std::max(side, 1) + kMultipleOf - 1) / kMultipleOf * kMultipleOf; };
    width = rounded_up(columns), height = rounded_up(rows);
    left = (width - columns) / 2, top = (height - rows) / 2;
    pixels.assign(3 * width * height, kPadding);
    for (int channel = 0; channel < 3; ++channel)
      for (int y = 0; y < rows; ++y)
        for (int x = 0; x < columns; ++x)
          pixels[(channel * height + top + y) * width + left + x] = photo.at((x + 0.5f) / gain, (y + 0.5f) / gain, channel);
  }
};

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("Usage: flag_boxes model.onnx photo.ppm");
  Letterbox input(read_ppm(arguments[2]));

  Ort::Env environment;
  environment.DisableTelemetryEvents();
  Ort::Session session(environment, arguments[1], Ort::SessionOptions());
  const std::array<int64_t, 4> shape{1, 3, input.height, input.width};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto pixels = Ort::Value::CreateTensor(memory, input.pixels.data(), input.pixels.size(), shape.data(), shape.size());
  const std::array inputs{"pixels"};
  const std::array outputs{"boxes", "scores", "labels", "ood_p_value", "is_ood"};
  const auto found = session.Run(Ort::RunOptions(), inputs.data(), &pixels, 1, outputs.data(), outputs.size());

  for (size_t row = 0; row < found[1].GetTensorTypeAndShapeInfo().GetElementCount(); ++row) {
    std::printf("%s %lld %.3f %.4f", found[4].GetTensorData<bool>()[row] ? "unknown" : "familiar",
                static_cast<long long>(found[2].GetTensorData<int64_t>()[row]), found[1].GetTensorData<float>()[row],
                found[3].GetTensorData<float>()[row]);
    for (int corner = 0; corner < 4; ++corner)
      std::printf(" %.2f", (found[0].GetTensorData<float>()[4 * row + corner] - (corner % 2 ? input.top : input.left)) / input.gain);
    std::puts("");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
