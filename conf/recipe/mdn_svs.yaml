# @package _global_
recipe: mdn_svs

features:
  questions: null
  sample_rate: null
  f0_floor: 60.0
  f0_ceil: 1100.0
  analysis: quick
  table: null
  deltas: null
  relative_f0: true
  codec: null
  speakers: auto
  vowels: null
  breaths: null
  noises: null

model:
  blocks: 6
  components: 4
  dim_wise: true
  tie_voicing: true
  log_sigma_min: -7.0
  relu: true
  pitch_width: 64

loss:
  mean_error: 5.0
  pitch_emphasis: 10.0
  pitch_error: absolute
  voicing: 0.3

debug:
  fault_layer: acoustic.blocks.1.dilated

train:
  max_steps: ${corpus_or_demo:5000,200}
  validate_every: ${corpus_or_demo:500,50}
  monitor: mcd_db

# A lower max_steps leaves this alone: a run that is stopped early and resumed must follow the same
# curve. A higher one stretches it.
scheduler:
  steps: ${corpus_or_demo:5000,200}
