// The schedules of "Cramming" (Geiping and Goldstein, 2022): curves over a position n from 0 to a total, on any clock.
#include <array>
#include <lathe/hook.hpp>
#include <numbers>

#include "length.hpp"

namespace lathe {
namespace {

struct Point {
    double n, total, warm_up;
    double counted;  // the position by count, even where n is by the wall clock

    double share() const { return n / total; }
    double after_warm_up(double position) const { return (position - warm_up) / std::max(1.0, total - warm_up); }
};

double falling_cosine(double share) { return (1 + std::cos(std::numbers::pi * share)) / 2; }
double peak(double share) { return 1 - std::abs(2 * share - 1); }
double dive(const Point& at, double part) { return std::min(1.0, (1 - at.share()) / part); }

double eight_peaks(const Point& at) {
    const double period = std::floor(at.total / 8);
    return peak(std::fmod(at.n, period) / period);
}

// The authors' code reads the count here, whatever the clock.
double polynomial(const Point& at) { return at.n > at.total ? 0 : 1 - at.after_warm_up(at.counted); }

struct Curve {
    const char* name;
    double (*factor)(const Point&);
    bool warms = false;
    bool cools = false;
};

constexpr std::array curves{
    Curve{"triangle2", [](const Point& at) { return std::min(0.25 + at.share(), 4 * (1 - at.share())); }},
    Curve{"triangle1", [](const Point& at) { return std::min(0.5 + at.share() / 1.5, 4 * (1 - at.share())); }},
    Curve{"constant", [](const Point& /*at*/) { return 1.0; }, true, true},
    Curve{"linear", [](const Point& at) { return std::max(0.0, 1 - at.after_warm_up(at.n)); }, true},
    Curve{"cosine-decay", [](const Point& at) { return falling_cosine(at.after_warm_up(at.n)); }, true},
    Curve{"cosine-annealing", [](const Point& at) { return falling_cosine(std::fmod(4 * at.after_warm_up(at.n), 1)); },
          true},
    Curve{"inverse-sqrt", [](const Point& at) { return std::sqrt(at.warm_up / at.n); }, true, true},
    Curve{"one-cycle", [](const Point& at) { return peak(at.share()); }},
    Curve{"multi-cycle", eight_peaks},
    Curve{"ramp", [](const Point& at) { return at.share(); }, false, true},
    Curve{"inv-cosine", [](const Point& at) { return 1 - falling_cosine(at.share()); }, false, true},
    Curve{"polynomial", polynomial, true},
    Curve{"dive", [](const Point& at) { return dive(at, 0.5); }},
    Curve{"dive-slow", [](const Point& at) { return dive(at, 0.75); }},
    Curve{"dive-fast", [](const Point& at) { return dive(at, 0.25); }}};

const Curve& read_curve(Options& options) {
    Strings names;
    for (const Curve& curve : curves) names.emplace_back(curve.name);
    return curves.at(std::ranges::find(names, options.choice("shape", names, "The curve")) - names.begin());
}

// The total where only hours limit the run: fine enough that whole positions do not show.
constexpr double fine_total = 1e9;

class Cramming {
public:
    explicit Cramming(Options& options)
        : curve_(read_curve(options)),
          clock_(options.choice("clock", {"micro_batches", "hours", "steps"}, "The limit that the curve spans")),
          warm_up_(
              read_length(options, "warmup", 0, "Below 1, a share; otherwise micro-batches, or steps on that clock")),
          cool_down_(read_length(options, "cooldown", 0, "A straight line to 0 at the end, in the units of warmup")),
          options_(options) {
        if (warm_up_ > 0 && !curve_.warms) options.reject("warmup", text("the shape ", curve_.name, " has none"));
        if (cool_down_ > 0 && !curve_.cools) options.reject("cooldown", text("the shape ", curve_.name, " has none"));
    }

    Record facts() const {
        return {{"reads_clock", clock_ == "hours"}, {"depends_on_layout", clock_ == "micro_batches"}};
    }

    void start(const Record& run) {
        total_ = static_cast<double>(run.get<int64_t>(clock_ == "steps" ? "steps" : "micro_batches"));
        if (clock_ == "hours") {
            budget_ = 3600 * run.get<double>("hours");
            if (budget_ == 0) options_.reject("clock", "needs train.hours");
            if (total_ == 0 && (warm_up_ >= 1 || cool_down_ >= 1 || is("polynomial")))
                options_.reject("clock", "a count, and the shape polynomial, need train.micro_batches as well");
            if (total_ == 0) total_ = fine_total;
        }
        if (total_ == 0) options_.reject("clock", "needs a limit in steps, tokens or micro-batches");
        rise_ = in_steps(warm_up_for(run, warm_up_), total_);
        fall_ = in_steps(cool_down_, total_);
        if (rise_ + fall_ > total_)
            options_.reject(fall_ > 0 ? "cooldown" : "warmup", text("does not fit into a run of ", total_));
        if (is("inverse-sqrt") && rise_ == 0) options_.reject("warmup", "inverse-sqrt is 0 throughout without one");
        if (is("multi-cycle") && total_ < 8)
            options_.reject("shape", text("has 8 cycles, and the run is ", total_, " long"));
    }

    // The authors move their schedule after each pass, so an update has the rate that its last pass began with.
    double factor(const Record& clocks) const {
        const auto counted = static_cast<double>(clocks.get<int64_t>(clock_ == "steps" ? "step" : "before_last_pass"));
        const double n = budget_ > 0 ? std::floor(total_ * clocks.get<double>("seconds") / budget_) : counted;
        if (n < rise_) return n / rise_;
        if (fall_ == 0 || n <= total_ - fall_) return curve_.factor({n, total_, rise_, counted});
        return std::max(0.0, curve_.factor({total_ - fall_, total_, rise_, counted}) * (total_ - n) / fall_);
    }

private:
    bool is(std::string_view shape) const { return curve_.name == shape; }

    const Curve& curve_;
    std::string clock_;
    double warm_up_, cool_down_;
    Options options_;
    double total_ = 0, budget_ = 0;
    double rise_ = 0, fall_ = 0;
};

LATHE_PLUGIN(schedule<Cramming>({"cramming", "Triangles, cycles and more, by micro-batches, steps or the wall clock"}));

}  // namespace
}  // namespace lathe
