route:
  name: reports_read_sales
  source: report-agent
  target_skill: sales.*
  condition: context.mode == "read_only"
  fallback_action: try_next_agent
