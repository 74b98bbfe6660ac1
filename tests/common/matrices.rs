//! Rules for a matrix of state that run in chunks, and some that only look as if they could.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, Dim, Keep, List, Model, Precision, Strategy, Tensor, dims};

use super::trial::Trial;

/// The sizes of a call.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub length: usize,
    pub heads: usize,
    pub keys: usize,
    pub values: usize,
}

/// One step's inputs. Each number lies between -1 and 1.
#[derive(Clone, Copy)]
pub struct Inputs {
    /// Three rows of keys for each head.
    q: Tensor,
    k: Tensor,
    z: Tensor,
    v: Tensor,
    /// Two columns with a number for each head.
    a: Tensor,
    b: Tensor,
    /// A weight with a row of keys for each head.
    w: Tensor,
}

/// From the state, a further carry like `z` and the inputs, the next of the two and a result.
type Step = fn(Tensor, Tensor, Inputs) -> (Tensor, Tensor, Tensor);

#[derive(Clone, Copy)]
pub struct Rule {
    pub name: &'static str,
    /// How its plan describes the step, after its sizes.
    pub form: &'static str,
    step: Step,
}

/// What surrounds a rule's scan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    Plain,
    Reversed,
    /// The padding is NaN.
    Ragged,
    /// The upper layer's values are the lower one's results.
    TwoLayers,
}

fn read(key: Tensor, state: Tensor) -> Tensor {
    Tensor::einsum("hk,hkv->hv", [key, state])
}

fn outer(key: Tensor, value: Tensor) -> Tensor {
    key.unsqueeze(2) * value.unsqueeze(1)
}

fn unit(key: Tensor) -> Tensor {
    key * (key.square().sum(Keep(-1)) + 1e-3).rsqrt()
}

/// From 0.82 to 1.
fn fading(gate: Tensor) -> Tensor {
    (gate * 0.1 - 0.1).exp().unsqueeze(2)
}

fn corrected(state: Tensor, key: Tensor, value: Tensor, strength: Tensor) -> Tensor {
    state + outer(key, strength * (value - read(key, state)))
}

pub const GATED_DELTA: Rule = Rule {
    name: "gated delta rule",
    form: "a decay for each head, the delta rule",
    step: |s, n, x| {
        let s = corrected(s * fading(x.a), unit(x.k), x.v, x.b.sigmoid());
        (s, n, read(x.q, s))
    },
};

pub const LOW_RANK: Rule = Rule {
    name: "diagonal plus low rank",
    form: "a decay for each key, feedback of rank 1",
    step: |s, n, x| {
        let z = unit(x.z);
        let s = s * fading(x.z + x.w) + outer(z * x.k.sigmoid(), read(-z, s)) + outer(x.k, x.v);
        (s, n, (x.q.unsqueeze(2) * s).sum(1))
    },
};

pub const RULES: [Rule; 17] = [
    GATED_DELTA,
    LOW_RANK,
    Rule {
        name: "linear attention",
        form: "no decay",
        step: |s, n, x| (s + outer(x.k, x.v), n, read(x.q, s + outer(x.k, x.v))),
    },
    Rule {
        name: "gated output norm",
        form: "a decay for each key",
        step: |s, n, x| {
            let s = s * fading(x.z) + outer(x.k, x.a * x.v);
            (s, n, unit(read(x.q, s)) * x.v.sigmoid())
        },
    },
    Rule {
        name: "normaliser and stabiliser",
        form: "a decay for each head",
        step: |s, n, x| {
            let largest = (n.slice(0..1) + x.a - 1.0).maximum(x.b);
            let (kept, added) = ((n.slice(0..1) + x.a - 1.0 - largest).exp(), (x.b - largest).exp());
            let s = kept.unsqueeze(2) * s + added.unsqueeze(2) * outer(x.k, x.v);
            let normaliser = kept * n + added * x.k;
            let result = read(x.q, s) / ((x.q * normaliser).row_sum().square() + 1.0);
            (s, Tensor::concat([largest, normaliser.slice(1..n.width())]), result)
        },
    },
    Rule {
        name: "shared keys",
        form: "a decay for each head",
        step: |s, n, x| {
            let s = s * fading(x.a) + x.k.at(0, 0).unsqueeze(1) * (x.b * x.v).unsqueeze(1);
            (s, n, Tensor::einsum("k,hkv->hv", [x.q.at(0, 0), s]) + x.v)
        },
    },
    Rule {
        name: "bonus for the newest",
        form: "a decay for each key, read before each step",
        step: |s, n, x| {
            let new = outer(x.k, x.v);
            (s * fading(x.z) + new, n, read(x.q, s + x.w.unsqueeze(2) * new))
        },
    },
    Rule {
        name: "two corrections",
        form: "a decay for each head, the delta rule, 2 sub-steps",
        step: |s, n, x| {
            let s = corrected(s * fading(x.a), unit(x.k), x.v, x.b.sigmoid());
            let s = corrected(s, unit(x.z), x.v.square(), x.a + 1.0);
            (s, n, read(x.q, s))
        },
    },
    Rule {
        name: "erases, leaks and writes",
        form: "a decay for each head, feedback of rank 1",
        step: |s, n, x| {
            let key = unit(x.k);
            let s = s - outer(key, x.a.sigmoid() * read(key, s));
            let s = s - s * (0.1 * x.b.sigmoid()).unsqueeze(2) + outer(key, x.v);
            (s, n, read(x.q, s))
        },
    },
    Rule {
        name: "reports its error",
        form: "no decay, the delta rule, read before each step",
        step: |s, n, x| {
            let error = x.v - read(unit(x.k), s);
            (s + outer(unit(x.k), error * 0.5), n, error)
        },
    },
    Rule {
        name: "resets",
        form: "a decay for each head, the delta rule",
        step: |s, n, x| {
            let s = x.a.at(0, 0).at(0, 0).less(-0.8).select(s.zeros_like(), s);
            let s = corrected(s * fading(x.a), unit(x.k), x.v, x.b.sigmoid());
            (s, n, read(x.q, s))
        },
    },
    Rule {
        name: "resets after the write",
        form: "a decay for each key",
        step: |s, n, x| {
            let s = x.a.unsqueeze(2).less(-0.8).select(s.zeros_like(), s * fading(x.z) + outer(x.k, x.v));
            (s, n, read(x.q, s))
        },
    },
    Rule {
        name: "masked writes",
        form: "a decay for each head",
        step: |s, n, x| {
            let write = x.b.unsqueeze(2).less(0.5).select(outer(x.k, x.v), s.zeros_like());
            let s = s * fading(x.a) - (1.0 - fading(x.a)) * write;
            (s, n, read(x.q, s))
        },
    },
    Rule {
        name: "only the last state",
        form: "a decay for each key",
        step: |s, n, x| (s * fading(x.z) + outer(x.k, x.v), n, x.v),
    },
    Rule {
        name: "decays that are zero or negative",
        form: "a decay for each key, the delta rule",
        step: |s, n, x| {
            let factor = x.z - x.z.detach() + (x.z.detach() * 4.0).round().maximum(-1.0).minimum(1.0) * 0.9;
            let s = corrected(s * factor.unsqueeze(2), unit(x.k), x.v, x.b.sigmoid());
            (s, n, read(x.q, s))
        },
    },
    Rule {
        name: "very strong decay",
        form: "a decay for each key",
        step: |s, n, x| {
            let s = s * (-(x.z * 2.0 + x.w * 3.0).exp()).exp().unsqueeze(2) + outer(x.k, x.v);
            (s, n, read(x.q, s))
        },
    },
    Rule {
        name: "nearly equal keys",
        form: "no decay, the delta rule",
        step: |s, n, x| {
            let s = corrected(s, unit(x.w + 0.2 * x.k), x.v, x.a * 0.01 + 0.99);
            (s, n, read(x.q, s))
        },
    },
];

/// No form describes these.
pub const NEAR_MISSES: [Rule; 7] = [
    near_miss("squashed state", |s, n, x| ((s + outer(x.k, x.v)).tanh(), n, read(x.q, s))),
    near_miss("squashed error", |s, n, x| (s + outer(x.k, (x.v - read(x.k, s)).tanh()), n, read(x.q, s))),
    near_miss("decay of each entry", |s, n, x| {
        (s * outer(x.z, x.v).sigmoid() + outer(x.k, x.v), n, read(x.q, s))
    }),
    near_miss("gated columns", |s, n, x| {
        (s + outer(x.k, x.v * read(x.k, s)) + outer(x.k, x.v), n, read(x.q, s))
    }),
    near_miss("detached reading", |s, n, x| (s + outer(x.k, x.v - read(x.k, s).detach()), n, read(x.q, s))),
    near_miss("returned state", |s, n, x| (s + outer(x.k, x.v), n, read(x.q, s) + s.square().sum(1))),
    near_miss("key from the last reading", |s, n, x| {
        let result = read(x.q, s);
        (s + outer(x.k * n, x.v), x.z * result.row_sum().tanh(), result)
    }),
];

const fn near_miss(name: &'static str, step: Step) -> Rule {
    Rule { name, form: "", step }
}

impl Rule {
    pub fn trial(&self, sizes: Sizes) -> Trial {
        self.trial_in(Setting::Plain, sizes)
    }

    /// In bf16.
    pub fn trial_in(&self, setting: Setting, sizes: Sizes) -> Trial {
        let Sizes { batch, length, heads, keys, values } = sizes;
        let rng = &mut SmallRng::seed_from_u64(1);
        let mut noise = |shape: &[usize]| Array::from_fn(shape, |_| rng.random_range(-1.0..1.0));
        let sequences = [("q", keys), ("k", keys), ("z", keys), ("v", values), ("a", 1), ("b", 1)];
        let (weight, mut inputs) = (noise(&[heads, keys]), Arrays::new());
        let lengths = Array::from_fn([batch], |row| (length - 1 - 7 * row % length) as f32);
        for (name, width) in sequences {
            let mut array = noise(&[batch, length, heads, width]);
            for row in
                array.data_mut().chunks_mut(length * heads * width).filter(|_| setting == Setting::Ragged)
            {
                row[(length - 1) * heads * width..].fill(f32::NAN);
            }
            inputs.insert(format!("input {name}"), array);
        }
        inputs.insert("first", noise(&[batch, heads, keys, values]));

        let model = Model::trace(|io| {
            let sequence = |(name, width)| {
                let dims: [Dim; 4] = dims!["batch", "length", heads, width];
                io.input::<List<List<Tensor>>>(&format!("input {name}"), dims)
            };
            let rows = List::zip_all(Vec::from(sequences.map(sequence)));
            let first: List<Tensor> = io.input("first", dims!["batch", heads, keys, values]);
            let w: Tensor = io.weight("w", &weight);
            let step = |(state, carry), xs: Vec<Tensor>| {
                let inputs = Inputs { q: xs[0], k: xs[1], z: xs[2], v: xs[3], a: xs[4], b: xs[5], w };
                let (state, carry, result) = (self.step)(state, carry, inputs);
                ((state, carry), result)
            };
            let start = |state| (state, Tensor::zeros([heads, keys]));
            let results = match setting {
                Setting::Plain => {
                    rows.zip(first).map(|(row, state)| List::zip_all(row).scan(start(state), step))
                }
                Setting::Reversed => {
                    rows.zip(first).map(|(row, state)| List::zip_all(row).scan_right(start(state), step))
                }
                Setting::Ragged => {
                    let lengths = io.input::<List<wavefold::IntTensor>>("lengths", dims!["batch"]);
                    rows.zip(first).zip(lengths).map(|((row, state), length)| {
                        let (last, results) = List::zip_all(row).take(length).scan(start(state), step);
                        (last, results.padded())
                    })
                }
                Setting::TwoLayers => rows.zip(first).map(|(row, state)| {
                    let (results, lasts) = List::stack([state, -state]).scan(row[3], |values, state| {
                        let row = [&row[..3], &[values], &row[4..]].concat();
                        let (last, results) = List::zip_all(row).scan(start(state), step);
                        (results, last)
                    });
                    (lasts.at(1), results)
                }),
            };
            let (lasts, results) = results.unzip();
            io.output("last", lasts.unzip().0);
            io.output("output", results);
        });
        if setting == Setting::Ragged {
            inputs.insert("lengths", lengths);
        }
        let trial = Trial::new(format!("{} ({setting:?})", self.name), (model.unwrap(), inputs));
        trial.strategy(Strategy::Auto).precision(Precision::Bf16)
    }
}

/// Every rule as it stands, and each other setting with some rules.
pub fn all(sizes: Sizes) -> Vec<Trial> {
    let settings = [Setting::Reversed, Setting::Ragged, Setting::TwoLayers];
    let others =
        settings.into_iter().flat_map(|it| [GATED_DELTA, RULES[4]].map(|rule| rule.trial_in(it, sizes)));
    RULES.iter().map(|rule| rule.trial(sizes)).chain(others).collect()
}
