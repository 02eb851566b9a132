site_name: fastheads
site_dir: build/site
theme: readthedocs
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_", "!^extra_repr$"]
