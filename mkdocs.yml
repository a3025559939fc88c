site_name: i2i_zoo
site_description: A component zoo for unpaired image-to-image translation
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, configs, i2i_zoo]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Paths are from the repository's root.
nav:
  - Overview: README.md
  - Start:
      - docs/install.md
      - docs/quickstart.md
      - docs/concepts.md
      - docs/your-images.md
      - configs/recipes/README.md
      - docs/migrating.md
  - Use:
      - docs/training.md
      - docs/images.md
      - docs/pairs.md
      - docs/domains.md
      - docs/long-runs.md
      - docs/several-processes.md
      - docs/translating.md
      - docs/video.md
      - docs/deploying.md
      - docs/sharing.md
      - docs/speed.md
  - Scientific images:
      - docs/scientific-images.md
      - docs/how-to/stain-transfer.md
      - docs/how-to/ct-to-mri.md
      - docs/how-to/geotiff.md
  - Research:
      - docs/how-to/experiment.md
      - docs/configs.md
      - docs/mixing.md
      - docs/losses.md
      - docs/metrics.md
      - docs/sweeps.md
      - docs/analysis.md
      - docs/papers.md
      - docs/datasets.md
      - configs/drn/README.md
  - Methods:
      - docs/model-zoo.md
      - docs/baselines.md
      - configs/ittr/README.md
      - configs/cut/README.md
      - configs/lsesim/README.md
      - configs/gcgan/README.md
      - configs/distancegan/README.md
      - configs/council_gan/README.md
      - configs/cyclegan/README.md
      - configs/dclgan/README.md
      - configs/ugatit/README.md
      - configs/unit/README.md
      - configs/munit/README.md
      - configs/i2isa/README.md
      - configs/dritpp/README.md
      - configs/stargan/README.md
      - configs/fixed_point_gan/README.md
      - configs/pix2pix/README.md
      - configs/mixed/README.md
  - Your own components:
      - docs/extending.md
      - docs/how-to/block.md
      - docs/how-to/generator.md
      - docs/how-to/discriminator.md
      - docs/how-to/loss.md
      - docs/how-to/method.md
      - docs/how-to/data-set.md
      - docs/how-to/metric.md
  - Reference:
      - docs/commands.md
      - docs/api.md
      - docs/catalogue.md
      - docs/checkpoints.md
  - The project:
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
      - configs/quickstart/staining/README.md
      - configs/quickstart/rings/README.md
