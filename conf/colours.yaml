# A method's colour in every plot. Other methods take a spare one, picked by their name.
methods:
  triton: "#d55e00"
  torch: "#4d4d4d"
  direct: "#0072b2"
  transfer: "#cc79a7"
  chunked: "#009e73"
  recurrent: "#8c6d31"
  forward: "#56b4e9"
  materialized: "#332288"
  all_templates: "#e69f00"
  multinomial: "#882255"
  gumbel: "#44aa99"
spare: ["#1f77b4", "#2ca02c", "#9467bd", "#c51b2d", "#17becf", "#bcbd22", "#e377c2", "#8c564b",
        "#ff9f40", "#254e70", "#6b8e23", "#7f7f7f"]
