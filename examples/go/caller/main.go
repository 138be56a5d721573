// Calls a skill: progress goes to stderr, and the output to stdout.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	pb "example.com/reach/gen/agentreach/v1"
	"example.com/reach/mesh"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: caller SKILL JSON")
	}
	ctx, executor := context.Background(), pb.NewExecutorServiceClient(mesh.Dial())
	task := mesh.Must(executor.Submit(ctx, &pb.SubmitRequest{Skill: os.Args[1], PayloadJson: os.Args[2]})).Task
	pages := mesh.Must(executor.WatchTask(ctx, &pb.WatchTaskRequest{TaskId: task.TaskId}))
	for {
		for _, event := range mesh.Must(pages.Recv()).Events {
			if attempt := event.GetAttempt(); attempt != nil {
				log.Printf("attempt %d on %s", attempt.Attempt, attempt.AgentId)
			} else if progress := event.GetProgress(); progress != nil {
				log.Printf("progress %q", progress.Message)
			} else if failure := event.GetState().GetError(); failure != nil {
				log.Fatalf("%s: %q", failure.Reason, failure.Message)
			} else if event.GetState().GetState() == pb.TaskState_TASK_STATE_SUCCEEDED {
				fmt.Println(event.GetState().OutputJson)
				return
			}
		}
	}
}
